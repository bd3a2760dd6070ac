// The glossary. PAGE_TERMS lists the terms that each page defines.

import { html } from "./vendor/preact-htm.min.js";

const TERMS = {
  "g CO₂e/kWh": "Carbon intensity: grams of greenhouse gas, as CO₂ equivalent, emitted for each kilowatt-hour of electricity.",
  "Carbon": "Greenhouse gas emitted for the electricity that jobs use, in g, kg or tonnes (t) of CO₂ equivalent.",
  "Cost": "Electricity, plus node rent and data transfer where those are configured.",
  "MWh": "A megawatt-hour, or 1,000 kWh. Electricity prices are per MWh.",
  "kWh": "A kilowatt-hour: 1,000 watts for one hour.",
  "Baseline": "What the same jobs would have emitted or cost if Lowtide had not delayed or moved them. Saved is the baseline minus the actual amount, so a negative saving is a loss.",
  "80% range": "The forecast's uncertainty: 8 in 10 values are expected inside it.",
  "Planned": "Capacity that deferred jobs are expected to use later. Running jobs are not included. Plans change with forecasts and new jobs.",
  "Feed": "A source of carbon or price values for a region. A stale feed has stopped sending them, and its region is not ranked on that signal.",
  "Allocated": "Requested by the running jobs and set aside for them, whether or not they use it.",
  "CPU load": "Measured CPU use as a share of the node, without bronze jobs. The scheduler admits bronze jobs into the rest.",
  "Forecast peak": "An upper estimate of CPU load in the next 15 minutes, without bronze jobs.",
  "Tier": "Gold jobs start first and are never preempted. Silver is the default. Bronze jobs use idle capacity, and are stopped first.",
  "Bronze jobs": "Jobs of the lowest tier. They use idle capacity, and are stopped when other work needs it.",
  "Slack": "How long a job can wait and still meet its deadline, or its max_delay: the longest wait that it allows.",
  "Home region": "Where a job would run without Lowtide, from its home field.",
  "Pausable": "The job can be stopped and later resumed from a checkpoint.",
  "Refused event": "Input that Lowtide could not use, such as malformed JSON or an unknown field.",
  "Degraded mode": "A part of Lowtide is failing, and a fallback or a retry is in effect.",
  "Weight": "A queue's entitlement relative to its sibling queues: weight 2 earns twice the share of weight 1.",
  "Late": "The job missed its deadline, or did not start within its max_delay.",
  "Rejected": "The job was invalid or could never run. Its page gives the reason.",
  "Deferred": "Waiting. The reason says for what.",
  "Attempt": "One run of a job. A retry, or a restart after a pause or preemption, is a new attempt.",
  "Exit status": "What the job's command returned: 0 for success, or 128 + N after signal N.",
  "GPU power limit": "A cap on the draw of each of the job's GPUs. The job runs more slowly, and usually uses less energy.",
  "Window": "The time from the start of a period to its job's deadline. The job runs in the best part of it.",
  "Overlap": "What a period does if the previous job has not ended: wait for that job, skip the period, or allow both. A skipped period is a rejected job.",
  "Maintenance": "An interval in which the node is drained. Before it, the node gets only jobs that end in time.",
  "Score": "Carbon and cost weighted by the pool's objective, plus penalties for contention, delay and data transfer. It has no unit; lower is better.",
  "Share now": "The largest fraction of the pool's CPU, memory or GPUs that the queue's running jobs are allocated now.",
  "Average share": "Current and past use, weighted equally. Within a tier, the queue furthest below its fair share goes first.",
  "Fair share": "The share that the queue's weight entitles it to, among queues with unfinished jobs. It is the tick on the bar.",
  "Guarantee": "Capacity that the queue can take back from queues that borrowed it.",
  "Limit": "The most that the queue and the queues below it can use at once.",
  "Gini index": "How unevenly the queues are served, relative to their fair shares: 0 is even, and 1 is the most uneven.",
  "Power draw": "Stated draw comes from the job's watts field, measured draw from the node's metrics, and modelled draw from the hardware type.",
  "Measured": "The share of the energy that was measured on the nodes. The rest is stated or modelled.",
  "Saved by slowing": "The estimated saving from GPU power limits. Carbon saved and cost saved come from shifting in time and region, and exclude it.",
  "Core-hours": "Allocated cores multiplied by hours, whether or not the jobs used them. GPU-hours count allocated GPUs in the same way.",
  "Intensity": "Average intensity covers all of the grid's power plants. Marginal intensity covers those that respond to extra demand.",
  "Error": "The mean absolute difference between forecast and measurement. For a load in percent, it is in percentage points.",
  "Step": "The interval between two samples of the metric.",
};

export const NODE_STATUSES = {
  up: "Accepts jobs.",
  down: "Reported as down. It gets no jobs.",
  silent: "Its heartbeats have stopped. It gets no jobs.",
  drained: "Taken out of service by lowtide drain or a node.drain event. It gets no jobs until it is resumed or its maintenance ends.",
  cordoned: "Its executor accepts no new jobs: the agent is stopping, or Kubernetes has cordoned it.",
  "set aside": "Several jobs failed on it in a row, so it gets no jobs for a while.",
  "stopping strays": "It still runs attempts that the scheduler gave up on, and gets jobs once they stop.",
  "unknown work": "It reports an attempt that the pool has no record of, and gets no jobs until that ends.",
};

export const FORECAST_FLAGS = {
  drifting: "Recent forecast errors are at least 2.5 times their usual size.",
  anomalous: "A sample in the last 15 minutes was far outside its forecast.",
  stale: "No recent sample has arrived.",
};

const PAGE_TERMS = new Map(
  Object.entries({
    "": ["Carbon", "Cost", "Baseline", "g CO₂e/kWh", "MWh", "80% range", "Planned", "Feed", "Allocated", "CPU load", "Forecast peak", "Late", "Rejected", "Refused event", "Degraded mode", "Tier"],
    jobs: ["Late", "Rejected", "Tier"],
    job: ["Carbon", "Cost", "Baseline", "g CO₂e/kWh", "MWh", "80% range", "Score", "Slack", "Late", "Deferred", "Attempt", "Tier", "Pausable", "Exit status", "GPU power limit"],
    schedules: ["Window", "Overlap"],
    nodes: ["CPU load", "Forecast peak", "Allocated", "Bronze jobs", "Maintenance"],
    node: ["CPU load", "Forecast peak", "80% range", "Error", "Step", "Allocated", "Attempt", "Bronze jobs", "Maintenance"],
    queues: ["Share now", "Average share", "Fair share", "Weight", "Allocated", "Guarantee", "Limit", "Gini index"],
    queue: ["Carbon", "Cost", "Baseline", "Home region", "kWh", "Measured", "Core-hours", "Late", "Share now", "Average share", "Fair share", "Weight", "Allocated", "Guarantee", "Limit"],
    grid: ["g CO₂e/kWh", "MWh", "80% range", "Planned", "Feed"],
    savings: ["Carbon", "Cost", "Baseline", "kWh", "Power draw", "Measured", "Saved by slowing", "Core-hours", "Intensity", "Home region", "Late"],
  }),
);

export const getDefinition = (term) => [TERMS, NODE_STATUSES, FORECAST_FLAGS].find((table) => Object.hasOwn(table, term))?.[term];

export function Glossary({ page }) {
  const terms = [...(PAGE_TERMS.get(page) ?? []), ...(page === "nodes" ? Object.keys(NODE_STATUSES) : [])];
  return terms.length > 0 && html`
    <aside class="glossary" aria-label="Terms and units">
      <h2>Terms and units</h2>
      <dl>${terms.map((term) => html`<div><dt>${term}</dt><dd>${getDefinition(term)}</dd></div>`)}</dl>
    </aside>`;
}
