import { html, useState } from "../vendor/preact-htm.min.js";
import { Chart, buildNullArray, buildTimeAxis } from "../chart.js";
import { RESOURCES, formatCompact, formatDateTime, formatDuration, formatNumber, formatPercent, formatResources, toUnixSeconds } from "../format.js";
import { AsyncContent, BarList, Card, DescriptionList, EmptyState, Heading, JobLink, Meter, SegmentedControl, StaleNotice, StatusBadge, Table, getVariant } from "../components.js";
import { buildPath, updateQuery, useParameter, usePolling } from "../session.js";
import { FORECAST_FLAGS, NODE_STATUSES } from "../terms.js";
import { formatMaintenanceWindow, getAllocation } from "./nodes.js";

const FRACTION_METRICS = ["cpu", "cpu_base", "memory", "gpu"];
const MAX_LISTED_SOURCES = 8;
const HISTORY_STEPS = [90, 360];
const METRIC_LABELS = new Map(
  Object.entries({ cpu_base: "CPU without bronze jobs", cpu: "CPU in total", memory: "Memory", gpu: "GPU", watts: "Power (W)" }),
);
const MODEL_LABELS = { served: "The forecast in use", hybrid: "Neural network", ses: "Exponential smoothing", "last-value": "Repeating the last sample" };
const MAX_EXPECTED_ABOVE_PEAK = 0.05;

export function NodePage({ query: { id = "", metric } }) {
  const response = usePolling(buildPath("nodes", id));
  const node = response.data;
  const notFound = html`<${Card}><${EmptyState} title="No such node in this pool">No <code>node.up</code> has named it.<//><//>`;
  const description = node?.free && [node.region, formatResources(node), node.gpu_model].filter(Boolean).join(" · ");
  return html`
    <${Heading} parent="Nodes" title=${html`${id} ${node && html`<${StatusBadge} status=${node.status} />`}`} description=${description} />
    ${node && node.status !== "up" && html`<section class="card status-card ${getVariant(node.status)}"><p>${NODE_STATUSES[node.status]}</p></section>`}
    ${node?.maintenance.length > 0 && html`
      <section class="card status-card wait" aria-label="Maintenance">
        ${node.maintenance.map((window) => html`<p>Maintenance from ${formatMaintenanceWindow(window)}.</p>`)}
      </section>`}
    <div class="split">
      <div class="stack"><${LoadPanel} id=${id} metric=${metric} load=${node?.load} /></div>
      <div class="stack">
        <${AsyncContent} response=${response} notFound=${notFound}>${() => html`<${AllocationCard} node=${node} /><${AttemptsCard} running=${node.running} />`}<//>
      </div>
    </div>`;
}

// The default metric is the one that the scheduler and the node list use: `cpu_base` if the node has it, else `cpu`.
function LoadPanel({ id, metric, load }) {
  const [steps, setSteps] = useParameter("steps", HISTORY_STEPS);
  const [highlightedSource, setHighlightedSource] = useState(null);
  const { data: forecast, error: forecastError } = usePolling(buildPath("forecasts", id), {}, 5000);
  const schedulerMetric = forecast?.cpu_base ? "cpu_base" : "cpu";
  const response = usePolling((forecast || forecastError) && buildPath("accuracy", id), { metric: metric ?? (forecast?.cpu_base && "cpu_base") }, 5000);
  const setMetric = (name) => updateQuery({ metric: name }, { replace: true });
  const getLabel = (name) => (name === "cpu" && schedulerMetric === "cpu" ? "CPU" : (METRIC_LABELS.get(name) ?? name));
  const notFound = html`<${Card} title="Load"><${EmptyState} title="No samples yet">A forecast follows the node's first <code>metric</code> event.<//><//>`;
  function renderReport(report) {
    const listedPeak = report.metric === schedulerMetric && load && { peak: load.peak };
    const band = forecast?.[report.metric]?.p50 && { ...forecast[report.metric], ...listedPeak };
    const format = FRACTION_METRICS.includes(report.metric) ? (share) => formatPercent(share) : formatCompact;
    const formatTick = FRACTION_METRICS.includes(report.metric) ? (share) => formatPercent(share, 1) : formatCompact;
    const metricOptions = Object.keys(report.metrics).map((name) => [name, getLabel(name)]);
    const historyOptions = HISTORY_STEPS.map((length) => [length, formatDuration(length * report.history.step_seconds)]);
    const controls = html`
      <div class="filters">
        ${band?.flags?.map((flag) => html`<${StatusBadge} status=${flag} />`)}
        ${metricOptions.length > 1 && html`<${SegmentedControl} label="Metric" options=${metricOptions} selected=${report.metric} onSelect=${setMetric} />`}
        <${SegmentedControl} label="History" options=${historyOptions} selected=${steps} onSelect=${setSteps} />
      </div>`;
    const spans = report.leaned_on.find((source) => source.name === highlightedSource)?.spans.map((span) => span.map(toUnixSeconds));
    const description = band && `Forecast peak in the next 15 minutes: ${format(band.peak)}. Model: ${(MODEL_LABELS[band.model] ?? band.model).toLowerCase()}.`;
    return html`
      <${Card} title="Load: ${getLabel(report.metric)}" description=${description} actions=${controls}>
        <${LoadChart} history=${report.history} steps=${steps} band=${band} forecast=${forecast} format=${format} formatTick=${formatTick} spans=${spans} />
        ${band?.flags?.map((flag) => html`<p class="note"><strong>${flag}:</strong> ${FORECAST_FLAGS[flag]}</p>`)}
        <${StaleNotice} error=${forecastError?.status !== 404 && forecastError} />
      <//>
      <div class="two-columns">
        <${AttributionCard} sources=${report.leaned_on} onHighlight=${setHighlightedSource} />
        <${AccuracyCard} ...${report.metrics[report.metric]} format=${FRACTION_METRICS.includes(report.metric) ? (share) => formatPercent(share, 2) : formatCompact} />
      </div>`;
  }
  return html`<${AsyncContent} response=${response} notFound=${notFound}>${renderReport}<//>`;
}

function LoadChart({ history, steps, band, forecast, format, formatTick, spans }) {
  const [past, end] = [history.values.slice(-steps), toUnixSeconds(history.end)];
  const x = buildTimeAxis(end - (past.length - 1) * history.step_seconds, history.step_seconds, past.length);
  const forecastTimes = band ? buildTimeAxis(toUnixSeconds(forecast.issued) + forecast.step_seconds, forecast.step_seconds, band.p50.length) : [];
  const elapsedCount = forecastTimes.filter((time) => time <= end).length;
  // Forecast lines start at the newest sample, unless it is more than 3 steps before the forecast.
  const isContiguous = forecastTimes[0] - end <= 3 * history.step_seconds;
  const alignForecast = (values = [], firstValue = past.at(-1)) => [...buildNullArray(past.length - 1), isContiguous ? firstValue : null, ...values.slice(elapsedCount)];
  const series = [
    { label: "Measured", values: [...past, ...buildNullArray(forecastTimes.length - elapsedCount)], color: "text", width: 1.5 },
    { label: "p90", values: alignForecast(band?.p90), color: "carbon", width: 0, isHidden: true },
    { label: "80% range", values: alignForecast(band?.p10), color: "carbon", width: 0, fill: 0.2, fillToIndex: 1 },
    { label: "Forecast", values: alignForecast(band?.p50), color: "carbon" },
    { label: "Forecast peak", values: alignForecast(forecastTimes.map(() => band.peak), band?.peak), color: "price", dashed: true, width: 1.5 },
  ];
  const range = (low, high) => uPlot.rangeNum(low, high, 0.15, true);
  return html`
    <${Chart} label="History and forecast" x=${[...x, ...forecastTimes.slice(elapsedCount)]} series=${series} axis=${{ format, formatTick, range }}
      spans=${spans} markers=${[[end, "newest sample"]]} height=${260} />`;
}

const AttributionCard = ({ sources, onHighlight }) => html`
  <${Card} title="Inputs of the neural network" description="The weight of each part of the history in its forecast. Point at one to see it on the chart.">
    ${sources.length ? html`
      <ul class="bars">
        ${sources.slice(0, MAX_LISTED_SOURCES).map(({ name, share, spans }) => html`
          <li key=${name} tabindex="0" title=${spans.map((span) => span.map(formatDateTime).join(" to ")).join("\n")}
            onPointerEnter=${() => onHighlight(name)} onPointerLeave=${() => onHighlight(null)} onFocus=${() => onHighlight(name)} onBlur=${() => onHighlight(null)}>
            <span>${name[0].toUpperCase() + name.slice(1)} <small>${describeSpans(spans)}</small></span>
            <strong>${formatPercent(share)}</strong>
            <${Meter} share=${share} variant="work" />
          </li>`)}
      </ul>`
    : html`<${EmptyState} title="Too little history">The network takes over after a few samples.<//>`}
  <//>`;

const describeSpans = (spans) => `(${spans.length > 1 ? `${spans.length} periods of ` : ""}${formatDuration(toUnixSeconds(spans[0][1]) - toUnixSeconds(spans[0][0]))})`;

function AccuracyCard({ windows, mae, in_band, above_peak, format }) {
  const maxError = Math.max(...Object.values(mae));
  const rows = Object.entries(mae).map(([model, error]) => ({ label: MODEL_LABELS[model] ?? model, value: format(error), share: error / maxError, variant: model === "served" ? "carbon" : "muted" }));
  const items = [
    ["In the 80% range", `${formatPercent(in_band)} of samples; the target is 80%`],
    ["Peak exceeded", html`<span class=${above_peak > MAX_EXPECTED_ABOVE_PEAK ? "bad" : ""}>${formatPercent(above_peak, 1)}</span> of forecasts; the target is 1%`],
  ];
  return html`
    <${Card} title="Accuracy" description="Each model's error on this node over about a day: lower is better">
      ${windows ? html`<${BarList} rows=${rows} /><${DescriptionList} items=${items} />` : html`<${EmptyState} title="Not scored yet">A forecast is scored once its 15 minutes have passed.<//>`}
    <//>`;
}

function AttemptsCard({ running }) {
  const columns = [
    ["Job", (attempt) => html`<${JobLink} id=${attempt.job} />`],
    ["State", (attempt) => html`<${StatusBadge} status=${attempt.state} />`],
    ["Attempt", (attempt) => attempt.attempt, "right"],
    ["GPU indexes", (attempt) => attempt.gpus.join(", ") || null, "right"],
  ];
  return html`
    <${Card} title="Jobs on it">
      ${running.length ? html`<${Table} label="Jobs on it" columns=${columns} rows=${running} />` : html`<p class="note">None now.</p>`}
    <//>`;
}

function AllocationCard({ node }) {
  const rows = Object.entries(RESOURCES).flatMap(([resource, { label }]) => (getAllocation(node, resource) ? { label, ...getAllocation(node, resource), variant: "work" } : []));
  const items = [
    ["Reserved for other processes", Object.values(node.reserved ?? {}).some(Boolean) && formatResources(node.reserved)],
    ["Bronze jobs", node.bronze_cpu > 0 && `${formatNumber(node.bronze_cpu, 2)} CPU`],
    ["Labels", Object.entries(node.labels ?? {}).map((pair) => pair.join("=")).join(", ")],
    ["Power", node.watts_max != null && `${formatNumber(node.watts_idle)} W idle, ${formatNumber(node.watts_max)} W at full load`],
    ["GPU power limits", node.gpu_power_limit_range && `${node.gpu_power_limit_range.map((watts) => formatNumber(watts)).join(" to ")} W`],
    ["Throttled to", node.throttle_watts != null && `${formatNumber(node.throttle_watts)} W`],
    ["Rent", node.price_per_hour != null && `${formatCompact(node.price_per_hour)} an hour${node.spot ? ", spot" : ""}`],
    ["Failure rate", node.failure_rate > 0 && `${formatPercent(node.failure_rate, 1)} of recent attempts`],
  ];
  return html`<${Card} title="Allocated to jobs"><${BarList} rows=${rows} /><${DescriptionList} items=${items} /><//>`;
}
