import { html } from "../vendor/preact-htm.min.js";
import { formatCount, formatDateTime, formatNumber, formatResources, sumValues } from "../format.js";
import { ArrayProgress, Card, EmptyState, Heading, JobLink, PageView, RelativeTime, SearchInput, SegmentedControl, StatusBadge, Table, WAIT_CODE_LABELS, describeFailure, setFilter, usePage } from "../components.js";

const STATE_FILTERS = [
  ["", "All"],
  ["waiting", "Waiting"],
  ["running,stopping", "Running"],
  ["finished", "Finished"],
  ["failed", "Failed"],
  ["rejected", "Rejected"],
  ["cancelled", "Cancelled"],
];

export function JobTable({ jobs, now }) {
  const renderStart = (job) => html`<${RelativeTime} time=${job.state === "waiting" ? job.until : job.started} now=${now} />`;
  const describeWaitCode = (job) => (job.state === "waiting" && WAIT_CODE_LABELS[job.code] ? `for ${WAIT_CODE_LABELS[job.code].replace(/^./, (letter) => letter.toLowerCase())}` : job.code);
  const renderDetail = (job) =>
    job.array ? html`<${ArrayProgress} array=${job.array} />` : job.state === "failed" ? describeFailure(job) : describeWaitCode(job);
  const columns = [
    ["Job", (job) => html`<${JobLink} id=${job.job} />`],
    ["State", (job) => html`<${StatusBadge} status=${job.state} /> ${job.missed_limit && html`<${StatusBadge} status="late" />`} <small class="desktop-only" title=${job.reason}>${renderDetail(job)}</small>`],
    ["Start", renderStart],
    ["Region", (job) => job.region, "desktop-only"],
    ["Request", formatResources, "desktop-only"],
    ["Queue", (job) => job.queue, "desktop-only"],
    ["User", (job) => job.user, "desktop-only"],
    ["Tier", (job) => job.tier, "desktop-only"],
    ["Submitted", (job) => html`<${RelativeTime} time=${job.submitted} now=${now} />`, "desktop-only right"],
  ];
  return html`<${Table} label="Jobs" columns=${columns} rows=${jobs} id="job" />`;
}

export function JobsPage({ overview, query: { q, state = "", queue, array, code, late, since, find } }) {
  const page = usePage("jobs", { q, state, queue, array, code, late, since, order: "newest", counts: "true" }, 50, q ? 6000 : 3000);
  const counts = page.response.data?.counts;
  const countJobs = (states) => counts && sumValues(states ? states.split(",").map((name) => counts[name] ?? 0) : Object.values(counts));
  const options = STATE_FILTERS.map(([states, title]) => [states, html`${title} <small>${formatNumber(countJobs(states))}</small>`]);
  const total = sumValues(Object.values(overview.jobs));
  const isFiltered = q || state || queue || array || code || late || since;
  const summary = counts && `${formatCount(countJobs(state), isFiltered ? "matching job" : "job")}, the newest first.`;
  const renderFilterChip = (name, text) => html`
    <button type="button" class="chip" title="Remove this filter" onClick=${() => setFilter({ [name]: "" })}>${text} ×</button>`;
  const empty = total
    ? html`<${EmptyState} title="No jobs match">Try fewer words, or another state.<//>`
    : html`<${EmptyState} title="No jobs yet">Submit one with <code>lowtide submit -- COMMAND</code>.<//>`;
  return html`
    <${Heading} title="Jobs" description="${summary ?? ""} A job is kept for 7 days after it ends." />
    <${Card}>
      <div class="filters">
        <${SearchInput} label="Search by id, name, user or queue" text=${q} focused=${find} />
        ${queue && renderFilterChip("queue", `Queue: ${queue}`)} ${code && renderFilterChip("code", `Waits for: ${WAIT_CODE_LABELS[code] ?? code}`)}
        ${array && renderFilterChip("array", `Tasks of ${array}`)}
        ${late && renderFilterChip("late", "Late")} ${since && renderFilterChip("since", `Not ended before ${Date.parse(since) ? formatDateTime(since) : since}`)}
        <${SegmentedControl} label="State" options=${options} selected=${state} onSelect=${(selected) => setFilter({ state: selected, code: "" })} />
      </div>
      <${PageView} ...${page} empty=${empty}>${(data) => html`<${JobTable} jobs=${data.jobs} now=${data.now} />`}<//>
    <//>`;
}
