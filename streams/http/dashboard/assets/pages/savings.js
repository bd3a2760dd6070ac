import { html } from "../vendor/preact-htm.min.js";
import { Chart } from "../chart.js";
import { PLACEHOLDER, formatCarbon, formatCompact, formatDateTime, formatMoney, formatMonth, formatNumber, formatPercent, toUnixSeconds } from "../format.js";
import { AsyncContent, BarList, Card, DescriptionList, EmptyState, Heading, QueueLink, SegmentedControl, Stat, Table } from "../components.js";
import { updateQuery, useParameter, usePolling } from "../session.js";

const GROUP_LABELS = { queue: "Queue", user: "User", region: "Region", month: "Month" };
const MAX_REPORT_ROWS = 500;

const getSavingVariant = (saved) => (saved > 1e-9 ? "good" : saved < -1e-9 ? "bad" : "");
export const describeBaseline = ({ baseline }) => `The baseline is ${baseline}.`;

function describePeriod({ months }) {
  if (!months.length) return "so far";
  const [first, last] = [months[0].month, months.at(-1).month];
  return first === last ? `in ${formatMonth(first)}` : `from ${formatMonth(first)} to ${formatMonth(last)}`;
}

// The history and its totals come from one response, so the headline and the chart cannot differ.
export function useSavings() {
  const history = usePolling("savings/history");
  return [history, { data: history.data?.total, error: history.error }];
}

export function SavingsStats({ response: { data: savings, error } }) {
  if (!savings) {
    return ["Carbon saved", "Cost saved"].map((label) => html`
      <${Stat} label=${label} value=${PLACEHOLDER}>${error ? html`<span class="bad">Could not load this.</span> ${error.message}` : "Loading"}<//>`);
  }
  const renderStat = (label, signal, saved, savedPercent, baseline, format) => html`
    <${Stat} label=${label} value=${format(saved)} variant=${getSavingVariant(saved)}>
      ${savedPercent == null
        ? savings[`no_${signal}_kwh`] > 0 ? `No ${signal} feed covers the energy used` : "Nothing to compare yet"
        : `${formatNumber(Math.abs(savedPercent), 1)}% ${savedPercent < 0 ? "above" : "below"} the baseline of ${format(baseline)}, ${describePeriod(savings)}`}
      ${error && html` <span class="bad">Not up to date.</span>`}
    <//>`;
  return html`
    ${renderStat("Carbon saved", "carbon", savings.carbon_saved_kg, savings.carbon_saved_pct, savings.baseline_carbon_kg, formatCarbon)}
    ${renderStat("Cost saved", "price", savings.cost_saved, savings.cost_saved_pct, savings.baseline_cost, (cost) => formatMoney(cost, savings.currency))}`;
}

export const SavingLimits = ({ savings }) => savings?.limits.map((limit) => html`<p class="note">${limit}</p>`);

export function SavingsChart({ response, height }) {
  const [field, setField] = useParameter("savings", ["carbon_kg", "cost"]);
  const total = response.data?.total;
  const [color, label, format] = field === "cost" ? ["price", "Cost saved", (cost) => formatMoney(cost, total.currency)] : ["carbon", "Carbon saved", formatCarbon];
  const actions = html`<${SegmentedControl} label="Measure" options=${[["carbon_kg", "Carbon"], ["cost", "Cost"]]} selected=${field} onSelect=${setField} />`;
  function renderChart({ cumulative }) {
    const [actual, baseline] = [cumulative[field], cumulative[`baseline_${field}`]];
    if (!baseline.at(-1) && !actual.at(-1)) {
      return html`<${EmptyState} title="Nothing to compare yet">This fills as jobs run in a region that has a ${color} feed.<//>`;
    }
    const saved = baseline.map((value, index) => value - actual[index]);
    const series = [{ label: `${label}, running total`, values: saved, color, fill: 0.16 }];
    return html`
      <${Chart} label=${label} x=${cumulative.times.map(toUnixSeconds)} series=${series} axis=${{ format }} height=${height}
        details=${[["Baseline", baseline], ["With Lowtide", actual]]} />
      ${getSavingVariant(saved[0]) && html`<p class="note">The chart starts on ${formatDateTime(cumulative.times[0])}, with the ${format(saved[0])} saved before then.</p>`}`;
  }
  return html`
    <${Card} title="Savings over time" description=${total && `All jobs ${describePeriod(total)}, running ones included`} actions=${actions}>
      <${AsyncContent} response=${response}>${renderChart}<//>
      <${SavingLimits} savings=${total} />
    <//>`;
}

export function SavingsPage({ query }) {
  const [history, response] = useSavings();
  const renderPage = (savings) => html`
    <div class="stats">
      <${SavingsStats} response=${response} />
      <${Stat} label="Energy used" value="${formatCompact(savings.energy_kwh)} kWh">
        ${savings.power ? `Power draw: ${savings.power}. ${formatPercent(savings.measured_share ?? 0)} of it was measured` : "No job has run yet"}
      <//>
      <${Stat} label="Carbon emitted" value=${formatCarbon(savings.carbon_kg)}>
        ${savings.no_carbon_kwh > 0 ? `No feed covers ${formatCompact(savings.no_carbon_kwh)} kWh` : `At ${savings.intensity ?? "average"} intensity`}
      <//>
    </div>
    <${SavingsChart} response=${history} height=${280} />
    ${savings.slowing_saved_kwh !== 0 && html`<${SlowingCard} ...${savings} />`}
    <${UsageCard} query=${query} description=${describeLosses(savings)} />
    ${savings.budgets.length > 0 && html`<${Budgets} ...${savings} />`}`;
  return html`
    <${Heading} title="Savings" description=${response.data && describeBaseline(response.data)} />
    <${AsyncContent} response=${response}>${renderPage}<//>`;
}

const describeLosses = ({ carbon_lost_kg, cost_lost, currency }) =>
  `Jobs that did worse than their baseline lost ${formatCarbon(carbon_lost_kg)} and ${formatMoney(cost_lost, currency)}, which is already subtracted`;

function SlowingCard({ slowing_saved_kwh: kwh, slowing_saved_kg: kg, slowing_saved_cost: cost, currency }) {
  const items = [["Energy", `${formatCompact(kwh)} kWh`], ["Carbon", formatCarbon(kg)], ["Cost", formatMoney(cost, currency)]];
  return html`
    <${Card} title="Saved by slowing" description="An estimate for jobs that ran under a GPU power limit. It is additional to the savings above, which come from shifting.">
      <${DescriptionList} items=${items} />
    <//>`;
}

// The report for the URL's `group`, a comma-separated list, and its dates `since` and `until`.
function UsageCard({ query: { group = "", since = "", until = "" }, description }) {
  const requestedGroups = Object.keys(GROUP_LABELS).filter((name) => group.split(",").includes(name));
  const groups = requestedGroups.length ? requestedGroups : ["queue"];
  const response = usePolling("report", { by: groups.join(), since, until }, 10_000);
  const toggleGroup = (name) => updateQuery({ group: (groups.includes(name) ? groups.filter((other) => other !== name) : [...groups, name]).join() }, { replace: true });
  const renderDateInput = (label, name, value) => html`
    <label class="note">${label} <input type="date" value=${value} onChange=${(event) => updateQuery({ [name]: event.target.value }, { replace: true })} /></label>`;
  const controls = html`
    <div class="filters">
      ${renderDateInput("From", "since", since)} ${renderDateInput("Before", "until", until)}
      <div class="choice" role="group" aria-label="Group by">
        ${Object.entries(GROUP_LABELS).map(([name, label]) => html`
          <button type="button" aria-pressed=${String(groups.includes(name))} onClick=${() => toggleGroup(name)}>${label}</button>`)}
      </div>
    </div>`;
  const renderReport = ({ by, rows, total, notes }) => html`
    <${SavingsTable} groups=${by} lines=${rows.slice(0, MAX_REPORT_ROWS)} currency=${total.currency} />
    ${rows.length > MAX_REPORT_ROWS && html`<p class="note">These are the first ${MAX_REPORT_ROWS} of ${formatNumber(rows.length)} rows. <code>lowtide report</code> prints them all.</p>`}
    ${notes.map((note) => html`<p class="note">${note}</p>`)}`;
  return html`
    <${Card} title="Where it comes from" description=${description} actions=${controls}>
      <${AsyncContent} response=${response}>${renderReport}<//>
    <//>`;
}

export function SavingsTable({ groups, lines, currency }) {
  if (!lines.length) return html`<${EmptyState} title="No job has run in this period" />`;
  const renderSaving = (text, amount, share) => html`<span class=${getSavingVariant(amount)}>${text}</span> <small>${share != null && `(${formatPercent(share / 100, 1)})`}</small>`;
  const nameRenderers = { month: formatMonth, queue: (id) => html`<${QueueLink} id=${id} />`, region: String, user: String };
  const hasValues = (field) => lines.some((line) => line[field]);
  const columns = [
    ...groups.map((group) => [GROUP_LABELS[group], (line) => line[group] && nameRenderers[group](line[group])]),
    ["Carbon saved", (line) => renderSaving(formatCarbon(line.carbon_saved_kg), line.carbon_saved_kg, line.carbon_saved_pct), "right"],
    ["Cost saved", (line) => renderSaving(formatMoney(line.cost_saved, currency), line.cost_saved, line.cost_saved_pct), "right"],
    hasValues("slowing_saved_kg") && ["Saved by slowing", (line) => renderSaving(formatCarbon(line.slowing_saved_kg), line.slowing_saved_kg), "right"],
    ["Carbon", (line) => formatCarbon(line.carbon_kg), "right"],
    ["Cost", (line) => formatMoney(line.cost, currency), "right"],
    ["Energy", (line) => `${formatCompact(line.energy_kwh)} kWh`, "right"],
    ["Measured", (line) => formatPercent(line.measured_share), "right"],
    ["Core-hours", (line) => formatCompact(line.core_hours), "right"],
    hasValues("gpu_hours") && ["GPU-hours", (line) => formatCompact(line.gpu_hours), "right"],
    ["Jobs", (line) => formatNumber(line.jobs), "right"],
    ["Late", (line) => formatNumber(line.late_jobs), "right"],
  ];
  return html`<${Table} label="Savings by ${groups.join(" and ")}" columns=${columns.filter(Boolean)} rows=${lines} />`;
}

export function Budgets({ budgets, currency }) {
  const buildRow = (queue, used, budget, format, signal) =>
    budget == null ? [] : { label: queue, value: `${format(used)} of ${format(budget)}`, share: used / budget, variant: used >= budget ? "bad" : signal };
  const rows = budgets.flatMap((budget) =>
    [
      buildRow(budget.queue, budget.carbon_kg, budget.carbon_budget_kg, formatCarbon, "carbon"),
      buildRow(budget.queue, budget.cost, budget.cost_budget, (cost) => formatMoney(cost, currency), "price"),
    ].flat(),
  );
  return html`<${Card} title="Budgets" description="This month, with what running jobs will still use"><${BarList} rows=${rows} /><//>`;
}
