import { html } from "../vendor/preact-htm.min.js";
import { formatCount, formatNumber, formatPercent, sumValues } from "../format.js";
import { AsyncContent, BarList, Card, EmptyState, Meter, Stat, WAIT_CODE_LABELS } from "../components.js";
import { buildLink, usePolling } from "../session.js";
import { CanaryCard } from "./canary.js";
import { RegionCard } from "./grid.js";
import { HealthCard } from "./health.js";
import { JobTable } from "./jobs.js";
import { FleetCard } from "./nodes.js";
import { SavingsChart, SavingsStats, useSavings } from "./savings.js";

const MAX_REGION_CARDS = 3;

export function OverviewPage({ overview, pools }) {
  const nodes = sumValues(Object.values(overview.nodes));
  return html`
    <h1 class="visually-hidden">Overview</h1>
    <${HealthCard} overview=${overview} pools=${pools} />
    ${nodes || sumValues(Object.values(overview.jobs)) ? html`<${PoolSummary} overview=${overview} nodes=${nodes} />` : html`<${GettingStarted} />`}`;
}

function PoolSummary({ overview, nodes }) {
  const [history, savings] = useSavings();
  const latest = usePolling("jobs", { order: "newest", limit: 6 });
  const { jobs, regions, late } = overview;
  const renderCountLink = (jobCount, label, query, variant) =>
    jobCount > 0 && html` · <a class=${variant} href=${buildLink("jobs", query)}>${formatNumber(jobCount)} ${label}</a>`;
  const sumResource = (field, resource) => sumValues(regions.map((region) => region[field][resource]));
  const resource = sumResource("capacity", "gpu") ? "gpu" : "cpu";
  const share = sumResource("capacity", resource) ? sumResource("use", resource) / sumResource("capacity", resource) : null;
  const regionsWithFeed = regions.filter((region) => region.grid).sort((a, b) => b.nodes - a.nodes);
  return html`
    <div class="stats">
      <${SavingsStats} response=${savings} />
      <${Stat} label="Jobs running" value=${formatNumber(jobs.running)}>
        ${formatNumber(jobs.waiting)} waiting
        <div>
          Last 7 days: ${formatNumber(jobs.finished)} finished${renderCountLink(jobs.failed, "failed", { state: "failed" }, "bad")}
          ${renderCountLink(jobs.rejected, "rejected", { state: "rejected" }, "bad")}${renderCountLink(late, "late", { late: "true" }, "bad")}
        </div>
      <//>
      <${Stat} label="${resource.toUpperCase()} allocated" value=${html`${formatPercent(share)}<${Meter} share=${share} variant="work" />`}>
        ${formatNumber(overview.nodes.up ?? 0)} of ${formatCount(nodes, "node")} up, in ${formatCount(regions.length, "region")}
      <//>
    </div>
    ${regionsWithFeed.length > 0 && html`
      <div class="card-grid">
        ${regionsWithFeed.slice(0, MAX_REGION_CARDS).map((region) => html`<${RegionCard} key=${region.region} region=${region} />`)}
      </div>`}
    ${regionsWithFeed.length > MAX_REGION_CARDS && html`<a class="more" href=${buildLink("grid")}>All ${regionsWithFeed.length} regions →</a>`}
    <div class="split">
      <${SavingsChart} response=${history} height=${170} />
      <${WaitCodesCard} countsByCode=${overview.waiting_for} total=${jobs.waiting} />
    </div>
    ${overview.canary && html`<${CanaryCard} currency=${savings.data?.currency} />`}
    <${FleetCard} />
    <${Card} title="Latest jobs" actions=${html`<a href=${buildLink("jobs")}>All jobs →</a>`}>
      <${AsyncContent} response=${latest}>
        ${(data) => (data.jobs.length ? html`<${JobTable} jobs=${data.jobs} now=${data.now} />` : html`<${EmptyState} title="No jobs yet" />`)}
      <//>
    <//>`;
}

function WaitCodesCard({ countsByCode, total }) {
  const rows = Object.entries(countsByCode).map(([code, jobs]) => ({
    label: WAIT_CODE_LABELS[code] ?? code,
    value: formatNumber(jobs),
    share: jobs / total,
    variant: code === "carbon" || code === "price" ? code : "work",
    href: buildLink("jobs", { state: "waiting", code: code in WAIT_CODE_LABELS && code }),
  }));
  return html`
    <${Card} title="What jobs wait for" description=${formatCount(total, "waiting job")}>
      ${total ? html`<${BarList} rows=${rows} />` : html`<${EmptyState} title="Nothing waits">Every job has started.<//>`}
    <//>`;
}

const SETUP_STEPS = [
  ["Add a node", "The agent announces this machine, reports its load and runs what is placed on it.", "lowtide agent"],
  ["Submit a job", "A deadline and a runtime let it wait for cleaner, cheaper power.", "lowtide submit --runtime 2h --deadline 12h -- python train.py"],
  ["Or watch a made-up fleet", "It runs on a fast clock, with a dashboard of its own.", "lowtide demo"],
];

const GettingStarted = () => html`
  <${Card} title="This pool is empty" description="It fills as soon as a node or a job arrives.">
    <ol class="steps">
      ${SETUP_STEPS.map(([title, text, command]) => html`<li><h3>${title}</h3><p>${text}</p><pre>${command}</pre></li>`)}
    </ol>
  <//>`;
