from streams.http.forecasts import merge_accuracy_reports
from streams.http.shapes.nodes import AccuracyReport, MetricAccuracy


def build_report(windows: float, error: float | None) -> AccuracyReport:
    counts = {"series": 1, "served_by_baseline": 0, "drifting": 1, "anomalous": 0}
    return AccuracyReport(
        {"cpu": MetricAccuracy(windows=windows, mae={"hybrid": error}, in_band=error, above_peak=error, **counts)}
    )


def test_accuracy_reports_merge_as_weighted_means():
    total = merge_accuracy_reports([build_report(3, 0.25), build_report(1, 0.75), build_report(0, None)]).metrics["cpu"]
    assert (total.series, total.drifting, total.mae) == (3, 3, {"hybrid": 0.375})
