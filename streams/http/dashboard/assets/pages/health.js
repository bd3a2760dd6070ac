// The Overview's list of problems. It shows "No problems" only after every request has succeeded.

import { html } from "../vendor/preact-htm.min.js";
import { formatCount, formatNumber, sumValues } from "../format.js";
import { RelativeTime } from "../components.js";
import { buildLink, session, usePolling } from "../session.js";
import { NODE_STATUSES } from "../terms.js";

const MAX_FEED_PROBLEMS = 3;

function listJobProblems({ recent, jobs, nodes }) {
  const { since } = recent;
  return [
    recent.failed > 0 && { variant: "bad", title: formatCount(recent.failed, "failed job"), detail: "in the last 24 hours", href: buildLink("jobs", { state: "failed", since }) },
    recent.late > 0 && { variant: "bad", title: formatCount(recent.late, "late job"), detail: "unfinished, or ended in the last 24 hours", href: buildLink("jobs", { late: "true", since }) },
    recent.rejected > 0 && { variant: "wait", title: formatCount(recent.rejected, "rejected job"), detail: "in the last 24 hours", href: buildLink("jobs", { state: "rejected", since }) },
    jobs.waiting > 0 && !nodes.up && { variant: "bad", title: "No node is up", detail: `for ${formatCount(jobs.waiting, "waiting job")}`, href: buildLink("nodes") },
  ];
}

function listNodeProblems({ nodes }) {
  const total = sumValues(Object.values(nodes));
  return Object.entries(nodes).filter(([status]) => status !== "up").map(([status, nodeCount]) => ({
    variant: status === "down" || status === "silent" ? "bad" : "wait",
    title: `${formatNumber(nodeCount)} of ${formatCount(total, "node")} ${status === "unknown work" ? "with " : ""}${status}`,
    detail: NODE_STATUSES[status],
    href: buildLink("nodes", { status }),
  }));
}

function listFeedProblems({ feed_problems: feeds }) {
  return [true, false].map((stale) => {
    const reasons = feeds.filter((feed) => feed.stale === stale).map((feed) => feed.reason);
    const remainder = reasons.length > MAX_FEED_PROBLEMS ? [`and ${formatNumber(reasons.length - MAX_FEED_PROBLEMS)} more`] : [];
    return reasons.length > 0 && {
      variant: "wait",
      title: formatCount(reasons.length, stale ? "stale feed" : "unusable feed"),
      detail: [...reasons.slice(0, MAX_FEED_PROBLEMS), ...remainder].join("; "),
      href: buildLink("grid"),
    };
  });
}

// Returns the degraded modes of the selected pool, then those of the other workers and pools.
function listDegradedModes(overview, { workers = [], pools = [] } = {}) {
  const describeModes = (modes, scope) => Object.entries(modes).map(([mode, cause]) => ({ variant: "wait", title: `Degraded (${mode})${scope}`, detail: cause }));
  const owner = pools.find(({ pool }) => pool === session.pool)?.worker ?? workers[0]?.worker;
  return [
    ...describeModes(overview.degraded, ""),
    ...workers.filter(({ worker }) => worker !== owner).flatMap(({ worker, degraded }) => describeModes(degraded, ` on ${worker}`)),
    ...pools.filter(({ pool }) => pool !== session.pool).flatMap(({ pool, degraded }) => describeModes(degraded, ` in pool ${pool}`)),
  ];
}

function describeRejections({ count: eventCount, truncated, latest, now }) {
  const detail = html`
    in the last 24 hours, in all pools. <code>lowtide watch --rejected</code> shows them in full.
    <details>
      <summary>Latest reasons</summary>
      <ul>${latest.map(({ time, reason, topic }) => html`<li>${reason} <small>${topic}, <${RelativeTime} time=${time} now=${now} /></small></li>`)}</ul>
    </details>`;
  return eventCount > 0 && { variant: "wait", title: `${truncated ? "At least " : ""}${formatCount(eventCount, "refused event")}`, detail };
}

export function HealthCard({ overview, pools }) {
  const rejections = usePolling("rejections", { pool: "" }, 10_000);
  const describeError = (subject, { error }) => error && { variant: "wait", title: `Could not check ${subject}`, detail: error.message };
  const problems = [
    session.offline && { variant: "bad", title: "This list is out of date", detail: "The latest request to the worker failed." },
    ...listNodeProblems(overview),
    ...listJobProblems(overview),
    !overview.placing && { variant: "bad", title: "Placement is paused" },
    !overview.deferring && { variant: "wait", title: "Deferring is switched off" },
    ...listFeedProblems(overview),
    ...listDegradedModes(overview, pools.data),
    rejections.data && describeRejections(rejections.data),
    !session.offline && describeError("refused events", rejections),
    !session.offline && describeError("the other workers", pools),
  ].filter(Boolean).sort((a, b) => (b.variant === "bad") - (a.variant === "bad"));
  const isLoaded = rejections.data && pools.data;
  const title = problems.length ? "Needs attention" : isLoaded ? "No problems" : "Checking for problems";
  return html`
    <section class="card health ${problems[0]?.variant ?? (isLoaded ? "good" : "plain")}" aria-label="Health">
      <h2>${title}</h2>
      ${problems.length > 0
        ? html`<ul>${problems.map((problem) => html`<${Problem} key=${problem.title} ...${problem} />`)}</ul>`
        : isLoaded && html`<p class="note">No node down, stale feed or degraded mode. No failed, late or rejected job and no refused event in the last 24 hours.</p>`}
    </section>`;
}

const Problem = ({ variant, title, detail, href }) => html`
  <li class=${variant}>${href ? html`<a href=${href}>${title}</a>` : html`<strong>${title}</strong>`} <div>${detail}</div></li>`;
