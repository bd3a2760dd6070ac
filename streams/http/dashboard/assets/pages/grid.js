import { html, useState } from "../vendor/preact-htm.min.js";
import { Chart, buildNullArray, buildTimeAxis } from "../chart.js";
import { RESOURCES, formatCompact, formatCount, formatDateTime, formatNumber, formatResources, toUnixSeconds } from "../format.js";
import { AsyncContent, Card, EmptyState, Heading, JobLink, SegmentedControl, Table } from "../components.js";
import { buildLink, buildPath, useParameter, usePolling } from "../session.js";

const REGION_PAGE_SIZE = 8;
const PLANNED_RUN_LIMITS = [10, 100, 1000];
const SIGNAL_LABELS = { carbon: "Carbon", price: "Price" };
export const getSignalUnit = (grid, signal) => (signal === "carbon" ? "g CO₂e/kWh" : grid.price.currency ? `${grid.price.currency}/MWh` : "per MWh");
const getPrimaryResource = (region) => (region.capacity.gpu ? "gpu" : "cpu");

// Charts the history and forecast of `signal`. With `resource`, also stacks its running and planned allocation.
export function SignalChart({ grid, signal, resource, hours = 48, markers = [], ...rest }) {
  const steps = Math.min(Math.ceil((hours * 3600) / grid.step_seconds), grid.steps);
  const past = grid[signal].past.slice(-Math.ceil(steps / 4));
  const alignForecast = (values) => [...buildNullArray(past.length), ...values.slice(0, steps)];
  const { p10, p50, p90 } = grid[signal];
  const usageSeries = resource ? [
    { label: `Planned ${RESOURCES[resource].unit}`, values: alignForecast(grid.booked[resource]), readoutValues: alignForecast(grid.planned[resource]), color: "work", side: true, stepped: true, width: 0, fill: 0.35 },
    { label: `Running ${RESOURCES[resource].unit}`, values: alignForecast(grid.running[resource]), color: "work", side: true, stepped: true, width: 0, fill: 0.8 },
  ] : [];
  const series = [
    ...usageSeries,
    { label: "p90", values: alignForecast(p90), color: signal, width: 0, isHidden: true },
    { label: "80% range", values: alignForecast(p10), color: signal, width: 0, fill: 0.16, fillToIndex: usageSeries.length },
    { label: SIGNAL_LABELS[signal], values: [...past, ...p50.slice(0, steps)], color: signal },
  ];
  const x = buildTimeAxis(toUnixSeconds(grid.start) - past.length * grid.step_seconds, grid.step_seconds, past.length + steps);
  const axis = { format: (value) => `${formatCompact(value)} ${getSignalUnit(grid, signal)}`, formatTick: formatCompact };
  const side = resource && { format: RESOURCES[resource].format, range: (_, high) => [0, Math.max(1.8 * high, 4)] };
  return html`
    <${Chart} label="${SIGNAL_LABELS[signal]} in ${grid.region}" x=${x} series=${series} axis=${axis} side=${side}
      markers=${[[toUnixSeconds(grid.issued), "now"], ...markers]} ...${rest} />`;
}

function describeMinimum(grid, signal) {
  const values = grid[signal].p50;
  const index = values.indexOf(Math.min(...values));
  return index ? `lowest ${formatCompact(values[index])}, on ${formatDateTime(toUnixSeconds(grid.start) + index * grid.step_seconds)}` : "at its lowest now";
}

const CurrentValue = ({ grid, signal }) =>
  grid?.[signal] && html`<span class="figure ${signal}"><strong>${formatNumber(grid[signal].now)}</strong> ${getSignalUnit(grid, signal)}</span>`;

const NoSignal = ({ grid, signal }) =>
  html`<${EmptyState} title="No fresh ${signal} feed">${grid.notes.find((note) => note.includes(signal))}<//>`;

export function RegionCard({ region }) {
  const response = usePolling(buildPath("grid", region.region), { limit: 1 }, 5000);
  const renderChart = (grid) => {
    const signal = grid.price && !grid.carbon ? "price" : "carbon";
    if (!grid[signal]) return html`<${NoSignal} grid=${grid} signal=${signal} />`;
    return html`<${SignalChart} grid=${grid} signal=${signal} resource=${getPrimaryResource(region)} hours=${24} height=${170} />`;
  };
  return html`
    <${Card} title=${html`<a href=${buildLink("grid")}>${region.region}</a>`}
      actions=${html`<div class="figures"><${CurrentValue} grid=${response.data} signal="carbon" /><${CurrentValue} grid=${response.data} signal="price" /></div>`}>
      <${AsyncContent} response=${response}>${renderChart}<//>
    <//>`;
}

const PLANNED_COLUMNS = [
  ["Planned job", (run) => html`<${JobLink} id=${run.job} />`],
  ["Start", (run) => html`<time datetime=${run.start}>${formatDateTime(run.start)}</time>`],
  ["End", (run) => formatDateTime(run.end)],
  ["Request", formatResources, "desktop-only"],
];

function PlannedJobs({ grid: { region, planned_runs: runs, planned_run_count: runCount }, limit, setLimit }) {
  if (!runCount) return html`<p class="note">No job is planned to start here later.</p>`;
  const nextLimit = PLANNED_RUN_LIMITS.find((candidate) => candidate > limit);
  return html`
    <${Table} label="Planned jobs in ${region}" columns=${PLANNED_COLUMNS} rows=${runs} />
    ${runCount > runs.length && html`
      <div class="pages">
        The first ${formatNumber(runs.length)} of ${formatCount(runCount, "planned run")}
        ${nextLimit && html`<button type="button" onClick=${() => setLimit(nextLimit)}>Show more</button>`}
      </div>`}`;
}

function RegionDetail({ region, resource }) {
  const [limit, setLimit] = useState(PLANNED_RUN_LIMITS[0]);
  const response = usePolling(region.grid && buildPath("grid", region.region), { limit }, 5000);
  const renderSignal = (grid, signal) => html`
    <div>
      ${grid[signal] ? html`
        <p class="lead"><${CurrentValue} grid=${grid} signal=${signal} /> now; ${describeMinimum(grid, signal)}</p>
        <${SignalChart} grid=${grid} signal=${signal} resource=${resource} height=${210} />`
      : html`<${NoSignal} grid=${grid} signal=${signal} />`}
    </div>`;
  const watts = response.data?.power_limit?.[0];
  const description = [formatCount(region.nodes, "node"), watts != null && `power is limited to ${formatCompact(watts / 1000)} kW`, ...(response.data?.notes ?? [])];
  return html`
    <${Card} title=${region.region} description=${description.filter(Boolean).join(" · ")}>
      ${region.grid
        ? html`
          <${AsyncContent} response=${response}>
            ${(grid) => html`
              <div class="two-columns">${renderSignal(grid, "carbon")}${renderSignal(grid, "price")}</div>
              <${PlannedJobs} grid=${grid} limit=${limit} setLimit=${setLimit} />`}
          <//>`
        : html`<${EmptyState} title="No grid feed">Jobs here start at once. Send <code>grid</code> events for this region, or add a feed to the settings.<//>`}
    <//>`;
}

export function GridPage({ overview: { regions } }) {
  const [resource, setResource] = useParameter("resource", Object.keys(RESOURCES), regions.some((region) => region.capacity.gpu) ? "gpu" : "cpu");
  const limits = regions.map((_, index) => index + 1);
  const [visibleCount, setVisibleCount] = useParameter("regions", limits, REGION_PAGE_SIZE);
  const options = Object.entries(RESOURCES).map(([name, { label }]) => [name, label]);
  return html`
    <${Heading} title="Grid" description="Each region's carbon intensity and electricity price for the next 48 hours, and the jobs planned there.">
      <${SegmentedControl} label="Resource" options=${options} selected=${resource} onSelect=${setResource} />
    <//>
    ${regions.slice(0, visibleCount).map((region) => html`<${RegionDetail} key=${region.region} region=${region} resource=${resource} />`)}
    ${regions.length > visibleCount && html`<button type="button" class="more" onClick=${() => setVisibleCount(Math.min(visibleCount + REGION_PAGE_SIZE, regions.length))}>More regions</button>`}
    ${!regions.length && html`<${Card}><${EmptyState} title="No regions yet">A region appears with its first node.<//><//>`}`;
}
