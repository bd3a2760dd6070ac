import { html } from "../vendor/preact-htm.min.js";
import { RESOURCES, formatDuration, formatNumber, formatPercent, formatResources } from "../format.js";
import { AsyncContent, Card, EmptyState, Heading, Meter, PaginatedList, QueueLink, Stat, Table } from "../components.js";
import { buildLink, usePolling } from "../session.js";
import { Budgets, SavingLimits, SavingsStats, SavingsTable, describeBaseline } from "./savings.js";

const createJobCountRenderer = (state) => (queue) =>
  html`<a href=${buildLink("jobs", { queue: queue.queue, state })}>${formatNumber(queue[state.split(",")[0]])}</a>`;

const describeResource = (queue) => queue.dominant_resource && `of ${RESOURCES[queue.dominant_resource].unit}`;

const COLUMNS = [
  ["Queue", ({ queue }) => html`<span style=${{ marginLeft: `${14 * (queue.split("/").length - 1)}px` }}><${QueueLink} id=${queue} /></span>`],
  ["Share now", (queue) => html`${formatPercent(queue.current_share, 1)} <small>${describeResource(queue)}</small>`],
  ["Average share", (queue) => html`<span class="gauge wide"><${Meter} share=${queue.share} marker=${queue.fair_share} variant="work" />${formatPercent(queue.share, 1)}</span>`],
  ["Fair share", (queue) => formatPercent(queue.fair_share, 1), "right"],
  ["Weight", (queue) => formatNumber(queue.weight, 2), "right desktop-only"],
  ["Running", createJobCountRenderer("running,stopping"), "right"],
  ["Waiting", createJobCountRenderer("waiting"), "right"],
  ["Allocated", (queue) => formatResources(queue.use)],
  ["Guarantee", (queue) => formatResources(queue.guarantee)],
  ["Limit", (queue) => formatResources(queue.limit, (amount) => amount !== null)],
];

const QueueTable = ({ queues }) => html`<${Table} label="Queues" columns=${COLUMNS} rows=${queues} id="queue" />`;

export function QueuesPage() {
  const empty = html`<${EmptyState} title="No queues yet">A queue appears with its first job, or in the settings.<//>`;
  return html`
    <${Heading} title="Queues" description="Each queue's figures include the queues below it. Open one for its savings by month." />
    <${Card}>
      <${PaginatedList} field="queues" query=${{}} size=${100} empty=${empty}>
        ${({ queues, capacity, gini, half_life_seconds: halfLife }) => html`
          <${QueueTable} queues=${queues} />
          <p class="note">
            The pool offers ${formatResources(capacity)}. In the average share, past use counts half as much after ${formatDuration(halfLife)}.
            The Gini index is ${formatNumber(gini, 2, 2)}.
          </p>`}
      <//>
    <//>`;
}

export function QueuePage({ query: { id = "" } }) {
  const queues = usePolling("queues", { queue: id, limit: 1 });
  const savings = usePolling("savings", { queue: id }, 5000);
  const queue = queues.data?.queues.find((candidate) => candidate.queue === id);
  const heading = html`<${Heading} parent="Queues" title=${id} description="Figures include the queues below it."><a href=${buildLink("jobs", { queue: id })}>Its jobs →</a><//>`;
  if (!id || (queues.data && !queue && savings.data?.months.length === 0)) {
    return html`${heading}<${Card}><${EmptyState} title="No such queue in this pool">No job or setting has named it.<//><//>`;
  }
  return html`
    ${heading}
    <div class="stats">
      <${SavingsStats} response=${savings} />
      ${queue && html`
        <${Stat} label="Share now" value=${formatPercent(queue.current_share, 1)}>${describeResource(queue) ?? "No job is running"}<//>
        <${Stat} label="Average share" value=${formatPercent(queue.share, 1)}>against a fair share of ${formatPercent(queue.fair_share, 1)}<//>`}
    </div>
    <${Card} title="Savings by month" description=${savings.data && describeBaseline(savings.data)}>
      <${AsyncContent} response=${savings}>${({ months, currency }) => html`<${SavingsTable} groups=${["month"]} lines=${months} currency=${currency} />`}<//>
      <${SavingLimits} savings=${savings.data} />
    <//>
    ${savings.data?.budgets.length > 0 && html`<${Budgets} ...${savings.data} />`}
    <${Card} title="Use and quota">
      <${PaginatedList} field="queues" query=${{ queue: id }} size=${100} empty=${html`<${EmptyState} title="This queue has no jobs now" />`}>
        ${(data) => html`<${QueueTable} queues=${data.queues} />`}
      <//>
    <//>`;
}
