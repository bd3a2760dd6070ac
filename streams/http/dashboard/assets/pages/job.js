import { html } from "../vendor/preact-htm.min.js";
import { formatCarbon, formatCompact, formatCount, formatDateTime, formatDuration, formatMoney, formatNumber, formatPercent, formatRelativeTime, formatResources, quoteArgument, toUnixSeconds } from "../format.js";
import { AsyncContent, BarList, Card, DescriptionList, EmptyState, Heading, JobLink, NodeLink, QueueLink, Stat, StatusBadge, Table, WAIT_CODE_LABELS, describeFailure, getVariant, renderInlineCode } from "../components.js";
import { buildLink, buildPath, usePolling } from "../session.js";
import { NODE_STATUSES } from "../terms.js";
import { SignalChart, getSignalUnit } from "./grid.js";

const MAX_LISTED_NODES = 24;
const TASK_VARIANTS = { finished: "work", running: "good", waiting: "wait", failed: "bad", cancelled: "muted" };
const RULE_LABELS = new Map(
  Object.entries({
    "not up": "Down or drained",
    regions: "In a region that it may not use",
    gpu_models: "Another GPU model",
    gpu_memory: "Too little GPU memory",
    selector: "Labels do not match its selector",
    spot: "Spot nodes, which it may not use",
    reserved: "Reserved for other queues or tiers",
    resources: "Too little of a custom resource",
    affinity: "Not near the jobs that it must be near",
    anti_affinity: "Near jobs that it must avoid",
    isolation: "Running jobs that it may not share with",
    gpu: "Too few free GPUs",
    memory: "Too little free memory",
    cpu: "Too little free CPU",
    headroom: "Too little idle CPU",
    reservation: "Reserved for another waiting job",
    gang: "Fit some replicas, but all must start together",
  }),
);

export function JobPage({ query: { id = "" } }) {
  const response = usePolling(`${buildPath("jobs", id)}/explain`);
  const notFound = html`
    <${Card}>
      <${EmptyState} title="No such job in this pool">
        A job is forgotten 7 days after it ends. <code>lowtide watch --rejected</code> shows submits that could not be used.
      <//>
    <//>`;
  return html`
    <${Heading} parent="Jobs" title=${html`${id} ${response.data && html`<${StatusBadge} status=${response.data.state} />`}`} />
    <${AsyncContent} response=${response} notFound=${notFound}>${(job) => html`<${JobExplanation} job=${job} />`}<//>`;
}

const JobExplanation = ({ job }) => html`
  <section class="card status-card ${getVariant(job.state)}" aria-label="Why">
    <p>${job.reason}</p>
    ${job.warnings?.map((warning) => html`<p><span class="bad">${warning}</span></p>`)}
    <${DescriptionList} items=${[["Failure", job.state === "failed" && describeFailure(job)], ["To start sooner", renderInlineCode(job.unblocked_by)], ["What if", job.plan.counterfactual]]} />
  </section>
  <${JobStats} job=${job} />
  <div class="split">
    <div class="stack">
      ${job.array && html`<${TasksCard} job=${job} />`}
      ${!job.ended && !job.array && html`<${RunCharts} job=${job} />`}
      ${job.plan.options?.length > 0 && html`<${PlanOptions} ...${job.plan} />`}
      <${Timeline} job=${job} />
    </div>
    <div class="stack">
      ${job.state !== "rejected" && html`<${NodeFilterCounts} ...${job.nodes} isWaiting=${job.state === "waiting"} />`}
      <${RequestCard} job=${job} />
    </div>
  </div>`;

function JobStats({ job }) {
  const { used, options = [], currency } = job.plan;
  const renderTime = (label, time, fallback) => html`<${Stat} label=${label} value=${time ? formatRelativeTime(time, job.now) : fallback}>${time && `${formatDateTime(time)} UTC`}<//>`;
  const [chosen, immediate] = ["chosen", "now"].map((label) => options.find((option) => option.label === label));
  const renderAmount = (label, field, format, uncoveredField) => {
    if (used && (used[field] || used[uncoveredField] < used.energy_kwh)) {
      return html`<${Stat} label=${job.ended ? label : `${label} so far`} value=${format(used[field])}>against a baseline of ${format(used[`baseline_${field}`])}<//>`;
    }
    const comparison = immediate?.[field] != null && `against ${format(immediate[field])} if it ran at once`;
    return html`<${Stat} label=${chosen ? `Planned ${label.toLowerCase()}` : label} value=${format(chosen?.[field])}>${comparison}<//>`;
  };
  return html`
    <div class="stats">
      ${job.state === "waiting" ? renderTime("Expected start", job.until, "Not known") : renderTime("Started", job.started, "Never")}
      ${job.ended ? renderTime("Ended", job.ended) : renderTime("Deadline", job.deadline, "None")}
      ${renderAmount("Carbon", "carbon_kg", formatCarbon, "no_carbon_kwh")}
      ${renderAmount("Cost", "cost", (cost) => formatMoney(cost, currency), "no_price_kwh")}
    </div>`;
}

function TasksCard({ job: { job: id, pool, array } }) {
  const rows = Object.entries(TASK_VARIANTS).map(([state, variant]) => ({
    label: state[0].toUpperCase() + state.slice(1),
    value: formatNumber(array[state]),
    share: array[state] / array.count,
    variant,
    href: buildLink("jobs", { array: id, state }),
  }));
  const poolOption = pool === "default" ? "" : ` --pool ${quoteArgument(pool)}`;
  return html`
    <${Card} title="Tasks" description="${formatCount(array.count, "task")}. A waiting task is listed once it may start soon."
      actions=${html`<a href=${buildLink("jobs", { array: id })}>All tasks →</a>`}>
      <${BarList} rows=${rows} />
      ${array.failed > 0 && html`<p class="note">To rerun those that did not finish: <code>lowtide resubmit ${quoteArgument(id)} --failed${poolOption}</code></p>`}
    <//>`;
}

function RunCharts({ job }) {
  const remainingSeconds = Math.max((job.runtime.expected ?? 0) - job.runtime.done, 0);
  const running = { region: job.region, start: job.started, end: Math.max(toUnixSeconds(job.started) + remainingSeconds, toUnixSeconds(job.now)) };
  const runs = job.state === "waiting" ? (job.plan.pieces ?? []) : [running];
  const regions = [...new Set(runs.map((run) => run.region))];
  return regions.map((region) => html`
    <${RegionRunChart} key=${region} job=${job} region=${region} runs=${runs.filter((run) => run.region === region)} />`);
}

function RegionRunChart({ job, region, runs }) {
  const { data: grid, error } = usePolling(buildPath("grid", region), { limit: 1 }, 5000);
  const signal = [job.code === "price" && "price", "carbon", "price"].find((name) => grid?.[name]);
  if (!grid && error && error.status !== 404) return html`<${Card} title="Its run in ${region}"><${AsyncContent} response=${{ error }} /><//>`;
  if (!signal) return null;
  const spans = runs.map((run) => [toUnixSeconds(run.start), toUnixSeconds(run.end)]);
  const hours = Math.max((Math.max(spans.at(-1)[1], toUnixSeconds(job.deadline) ?? 0) - toUnixSeconds(job.now)) / 3600 + 4, 12);
  return html`
    <${Card} title="Its run in ${region}" description="Shaded: ${spans.map((span) => span.map(formatDateTime).join(" to ")).join("; ")}. The line is the ${signal} in ${getSignalUnit(grid, signal)}.">
      <${SignalChart} grid=${grid} signal=${signal} hours=${hours} spans=${spans} height=${190}
        markers=${job.deadline ? [[toUnixSeconds(job.deadline), "deadline"]] : []} />
    <//>`;
}

function PlanOptions({ options, currency }) {
  const renderNote = ({ label }) => (label === "chosen" ? html`<${StatusBadge} status="chosen" />` : label === "now" ? html`<small>at once, if capacity were free</small>` : "");
  const columns = [
    ["Region", (option) => html`${option.region} ${renderNote(option)}`, "wraps"],
    ["Start", (option) => formatDateTime(option.start), "wraps"],
    ["Carbon", (option) => formatCarbon(option.carbon_kg), "right"],
    ["Cost", (option) => formatMoney(option.cost, currency), "right"],
    ["Score", (option) => formatCompact(option.score), "right desktop-only"],
  ];
  return html`
    <${Card} title="Options weighed" description="Of the options with free capacity, the one with the lowest score is chosen.">
      <${Table} label="Options weighed" columns=${columns} rows=${options} />
    <//>`;
}

function describeRule(rule) {
  if (RULE_LABELS.has(rule)) return RULE_LABELS.get(rule);
  if (Object.hasOwn(NODE_STATUSES, rule)) return `Status: ${rule}`;
  return Object.hasOwn(WAIT_CODE_LABELS, rule) ? `Have capacity, but it waits for: ${WAIT_CODE_LABELS[rule]}` : `Excluded by ${rule}`;
}

function NodeFilterCounts({ total, removed, left, isWaiting }) {
  const rows = [
    ...Object.entries(removed).map(([rule, nodeCount]) => ({ label: describeRule(rule), value: formatNumber(nodeCount), share: nodeCount / total, variant: "muted" })),
    { label: isWaiting ? "Pass every check" : "Match its requirements", value: formatNumber(left), share: left / total, variant: "carbon" },
  ];
  return html`
    <${Card} title="Which nodes can run it" description="Of the ${formatCount(total, "node")} in the pool now, each under the first check that it fails">
      ${total ? html`<${BarList} rows=${rows} />` : html`<${EmptyState} title="The pool has no nodes" />`}
    <//>`;
}

const Timeline = ({ job }) => html`
  <${Card} title="Timeline">
    <ol class="timeline">
      ${[{ time: job.submitted, what: "submitted" }, ...job.timeline].map(({ time, what, why }) => html`
        <li class=${getVariant(what)}><strong>${what}</strong> <time datetime=${time}>${formatDateTime(time)}</time>${why && html`<p>${why}</p>`}</li>`)}
    </ol>
  <//>`;

function RequestCard({ job }) {
  const nodes = [...new Set(job.slots.map((slot) => slot.node))];
  const nodeLinks = html`
    ${nodes.slice(0, MAX_LISTED_NODES).map((id) => html`<${NodeLink} id=${id} /> `)}
    ${nodes.length > MAX_LISTED_NODES && `and ${formatNumber(nodes.length - MAX_LISTED_NODES)} more`}`;
  const { used } = job.plan;
  const items = [
    ["Needs", formatResources(job)],
    ["Runtime", job.runtime.expected ? `about ${formatDuration(job.runtime.expected)}` : job.request.runtime === "forever" ? "a service" : "not known"],
    ["Time limit", job.request.time_limit && formatDuration(job.request.time_limit)],
    ["Starts after", job.request.start_after && formatDateTime(job.request.start_after)],
    ["Starts within", job.request.max_delay != null && formatDuration(job.request.max_delay)],
    ["Queue", html`<${QueueLink} id=${job.queue} />`],
    ["Tier", `${job.tier}, priority ${job.priority}${job.request.pausable ? ", pausable" : ""}`],
    ["Task of", job.array_index != null && html`<${JobLink} id=${job.job.slice(0, job.job.lastIndexOf("_"))} />`],
    ["Schedule", job.schedule && html`<a href=${buildLink("schedules")}>${job.schedule}</a>`],
    ["Name", job.name],
    ["User", job.user],
    ["May run in", (job.request.regions ?? [job.request.home ?? "any region"]).join(", ")],
    ["Attempt", job.attempt > 0 && `${job.attempt}, in ${job.region}`],
    ["Exit status", job.exit_code != null && String(job.exit_code)],
    ["GPU power limit", job.gpu_power_limit && `${formatNumber(job.gpu_power_limit)} W for each GPU`],
    ["GPU utilization", job.gpu_utilization != null && formatPercent(job.gpu_utilization)],
    ["Energy", used?.energy_kwh > 0 && `${formatCompact(used.energy_kwh)} kWh, ${formatPercent(used.measured_share ?? 0)} measured`],
    ["Saved by slowing", used?.slowing_saved_kwh && `about ${formatCompact(used.slowing_saved_kwh)} kWh and ${formatCarbon(used.slowing_saved_kg)}`],
    ["Nodes", nodes.length > 0 && nodeLinks],
  ];
  return html`
    <${Card} title="Request">
      <${DescriptionList} items=${items} />
      <details><summary>As submitted, without its payload</summary><pre>${JSON.stringify(job.request, null, 2)}</pre></details>
    <//>`;
}
