import { html } from "../vendor/preact-htm.min.js";
import { RESOURCES, formatCount, formatDateTime, formatNumber, formatPercent, sumValues } from "../format.js";
import { FLEET_COLUMNS, HeatMap } from "../heatmap.js";
import { AsyncContent, Card, EmptyState, Heading, Meter, NodeLink, PageView, SearchInput, SegmentedControl, StatusBadge, Table, setFilter, usePage } from "../components.js";
import { useParameter, usePolling } from "../session.js";

const NoNodes = () => html`<${EmptyState} title="No nodes yet">Run <code>lowtide agent</code> on a machine, or send a <code>node.up</code> event.<//>`;

export function FleetCard() {
  const response = usePolling("fleet", {}, 5000);
  const availableColumns = FLEET_COLUMNS.filter(([index]) => response.data?.regions.some((region) => region.nodes.some((row) => row[index] !== null)));
  const [columnIndex, setColumnIndex] = useParameter("colour", availableColumns.map(([index]) => index), (availableColumns[0] ?? FLEET_COLUMNS[0])[0]);
  const actions = availableColumns.length > 0 && html`<${SegmentedControl} label="Colour by" options=${availableColumns} selected=${columnIndex} onSelect=${setColumnIndex} />`;
  return html`
    <${Card} title="Fleet" description="CPU load and its forecast peak exclude bronze jobs" actions=${actions}>
      <${AsyncContent} response=${response}>
        ${({ regions }) => (regions.length ? html`<${HeatMap} regions=${regions} columnIndex=${columnIndex} />` : html`<${NoNodes} />`)}
      <//>
    <//>`;
}

// Returns {share, value} for the allocated part of the node's allocatable `resource`, or null if it has none.
export function getAllocation(node, resource) {
  const allocatable = node.free ? node[resource] - (node.reserved[resource] ?? 0) : 0;
  if (allocatable <= 0) return null;
  const [used, { format }] = [Math.max(allocatable - node.free[resource], 0), RESOURCES[resource]];
  return { share: used / allocatable, value: `${format(used)} of ${format(allocatable)}` };
}

const createGaugeRenderer = (resource) => (node) => {
  const allocation = getAllocation(node, resource);
  return allocation && html`<span class="gauge"><${Meter} share=${allocation.share} variant="work" />${allocation.value}</span>`;
};

export const formatMaintenanceWindow = ({ start, end }) => `${formatDateTime(start)} ${end ? `to ${formatDateTime(end)}` : "until resumed"}`;

const COLUMNS = [
  ["Node", (node) => html`<${NodeLink} id=${node.node} />`],
  ["Status", (node) => html`<${StatusBadge} status=${node.status} />`],
  ["Region", (node) => node.region, "desktop-only"],
  ["CPU allocated", createGaugeRenderer("cpu"), "desktop-only"],
  ["GPU allocated", createGaugeRenderer("gpu"), "desktop-only"],
  ["GPU model", (node) => node.gpu_model, "desktop-only"],
  ["CPU load", (node) => formatPercent(node.load?.last), "right"],
  ["Forecast peak", (node) => formatPercent(node.load?.peak), "right desktop-only"],
  ["Jobs", (node) => formatNumber(new Set(node.running.map((attempt) => attempt.job)).size), "right"],
];
const MAINTENANCE_COLUMN = ["Maintenance", (node) => node.maintenance[0] && formatMaintenanceWindow(node.maintenance[0]), "desktop-only"];
const selectColumns = (nodes) => (nodes.some((node) => node.maintenance.length) ? [...COLUMNS, MAINTENANCE_COLUMN] : COLUMNS);

export function NodesPage({ overview, query: { q, status = "" } }) {
  const total = sumValues(Object.values(overview.nodes));
  const page = usePage("nodes", { q, status, counts: "true" }, 25, 5000);
  const counts = page.response.data?.counts;
  const countNodes = (name) => counts && (name ? (counts[name] ?? 0) : sumValues(Object.values(counts)));
  const statuses = new Set(["", ...Object.keys(overview.nodes), status]);
  const options = [...statuses].map((name) => [name, html`${name || "All"} <small>${formatNumber(countNodes(name))}</small>`]);
  const matches = (q || status) && counts ? ` The filter matches ${formatNumber(countNodes(status))}.` : "";
  return html`
    <${Heading} title="Nodes" description="${formatCount(total, "node")} in ${formatCount(overview.regions.length, "region")}.${matches}" />
    <${FleetCard} />
    ${total > 0 && html`
      <${Card}>
        <div class="filters">
          <${SearchInput} label="Search by name, region or GPU model" text=${q} />
          <${SegmentedControl} label="Status" options=${options} selected=${status} onSelect=${(selected) => setFilter({ status: selected })} />
        </div>
        <${PageView} ...${page} empty=${html`<${EmptyState} title="No nodes match" />`}>
          ${({ nodes }) => html`<${Table} label="Nodes" columns=${selectColumns(nodes)} rows=${nodes} id="node" />`}
        <//>
      <//>`}`;
}
