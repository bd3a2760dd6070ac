import { html } from "../vendor/preact-htm.min.js";
import { PLACEHOLDER, formatCarbon, formatCount, formatDateTime, formatDuration, formatMoney, formatNumber, formatPercent } from "../format.js";
import { AsyncContent, Card, StatusBadge, Table } from "../components.js";
import { usePolling } from "../session.js";

export function CanaryCard({ currency }) {
  const response = usePolling("canary", {}, 10_000);
  // [label, format, isHigherBetter] for each measure.
  const measures = {
    late: ["Late", (share) => formatPercent(share, 1), false],
    wait_s: ["Wait", formatDuration, false],
    carbon_saved_kg: ["Carbon saved", formatCarbon, true],
    cost_saved: ["Cost saved", (cost) => formatMoney(cost, currency), true],
  };
  const formatSigned = (row, value, positiveSign = "") => (value == null ? PLACEHOLDER : (value < 0 ? "−" : positiveSign) + row.format(Math.abs(value)));
  const getDifferenceVariant = ({ interval, isHigherBetter }) => (interval?.[0] * interval?.[1] > 0 ? (interval[0] > 0 === isHigherBetter ? "good" : "bad") : "");
  const columns = [
    ["For each job", (row) => row.label],
    ["Control", (row) => formatSigned(row, row.control), "right"],
    ["Canary", (row) => formatSigned(row, row.canary), "right"],
    ["Difference", (row) => html`<span class=${getDifferenceVariant(row)}>${formatSigned(row, row.difference, "+")}</span>`, "right"],
    ["95% interval", (row) => row.interval?.map((bound) => formatSigned(row, bound, "+")).join(" to "), "right"],
  ];
  const renderReport = ({ name, state, share, started, jobs, reason, measures: results }) => html`
    <${Card} title=${html`Canary: ${name} <${StatusBadge} status=${state} />`}
      description="On ${formatPercent(share, 1)} of new jobs since ${formatDateTime(started)}: ${formatCount(jobs.canary, "job")}, against ${formatNumber(jobs.control)}">
      <p class="note">Canary jobs are planned with the settings on trial, and control jobs with the current ones. A difference is significant if its 95% interval excludes 0.</p>
      ${reason && html`<p>${reason}</p>`}
      <${Table} label="Canary against control" columns=${columns}
        rows=${Object.entries(measures).map(([key, [label, format, isHigherBetter]]) => ({ ...results[key], label, format, isHigherBetter }))} />
    <//>`;
  return html`<${AsyncContent} response=${response}>${renderReport}<//>`;
}
