// Shared UI components. Every value is rendered as text, never as HTML.

import { html, useEffect, useLayoutEffect, useRef } from "./vendor/preact-htm.min.js";
import { PLACEHOLDER, formatDateTime, formatNumber, formatRelativeTime } from "./format.js";
import { buildLink, getLastUrl, getRoute, session, updateQuery, usePolling } from "./session.js";
import { getDefinition } from "./terms.js";

const TOOLTIP_GAP_PIXELS = 14;
const STATUSES_BY_VARIANT = {
  good: ["running", "up", "placed", "chosen"],
  wait: ["waiting", "deferred", "drained", "cordoned", "unknown work", "set aside", "requeued"],
  busy: ["stopping", "stopping strays"],
  bad: ["failed", "rejected", "down", "silent", "late", "drifting", "anomalous", "stale", "rolled back"],
};
export const getVariant = (status) => Object.keys(STATUSES_BY_VARIANT).find((name) => STATUSES_BY_VARIANT[name].includes(status)) ?? "plain";

export const WAIT_CODE_LABELS = {
  carbon: "Cleaner power",
  price: "Cheaper power",
  capacity: "Free capacity",
  quota: "Its queue's limit",
  queue: "Its queue to be configured",
  headroom: "Idle CPU on a node",
  dependency: "Jobs that it depends on",
  start_after: "Its earliest start time",
  backoff: "The delay before a retry",
  preemption: "Preempted jobs to stop",
  paused: "Placement to resume",
  budget: "Its queue's monthly budget",
  power_limit: "The region's power limit",
};

const FAILURE_CAUSE_LABELS = { time_limit: "out of time", out_of_memory: "out of memory" };
export const describeFailure = ({ cause, exit_code: exitCode }) =>
  [FAILURE_CAUSE_LABELS[cause], exitCode != null && `exit status ${exitCode}`].filter(Boolean).join(", ");

export const StatusBadge = ({ status }) => html`<span class="badge ${getVariant(status)}" title=${getDefinition(status)}>${status}</span>`;
export const JobLink = ({ id }) => html`<a class="name" href=${buildLink("job", { id })} title=${id}>${id}</a>`;
export const QueueLink = ({ id }) => html`<a class="name" href=${buildLink("queue", { id })} title=${id}>${id}</a>`;
export const NodeLink = ({ id }) => html`<a class="name" href=${buildLink("node", { id })} title=${id}>${id}</a>`;

// Shows the text from the first backtick to the last as code, so a backtick in a job id inside the command is kept.
export const renderInlineCode = (text) => text?.split(/`(.+)`/s).map((part, index) => (index % 2 ? html`<code>${part}</code>` : part));

export const RelativeTime = ({ time, now }) =>
  time ? html`<time datetime=${time} title="${formatDateTime(time)} UTC">${formatRelativeTime(time, now)}</time>` : PLACEHOLDER;

export const Heading = ({ title, parent, description, children }) => html`
  <div class="heading">
    <div>
      ${parent && html`<a class="parent" href=${getLastUrl(parent.toLowerCase())}>← ${parent}</a>`}
      <h1>${title}</h1>
      ${description && html`<p>${description}</p>`}
    </div>
    ${children}
  </div>`;

export const Card = ({ title, description, actions, children }) => html`
  <section class="card">
    ${title && html`<header><div><h2>${title}</h2>${description && html`<p>${description}</p>`}</div>${actions}</header>`}
    ${children}
  </section>`;

export const Stat = ({ label, value, variant = "", children }) => html`
  <div class="card stat"><span>${label}</span><strong class=${variant}>${value}</strong><div>${children}</div></div>`;

export const EmptyState = ({ title, children }) => html`<div class="empty"><strong>${title}</strong><p>${children}</p></div>`;

// Renders `children(data)`, a loading skeleton, or the error. `notFound` replaces the error if the status is 404.
export function AsyncContent({ response: { data, error }, notFound, children }) {
  if (data) return html`<${StaleNotice} error=${error} />${children(data)}`;
  if (!error) return html`<div class="skeleton" role="status" aria-label="Loading"></div>`;
  if (error.status === 404 && notFound) return notFound;
  const isRetried = error.status === 0 || error.status >= 500;
  return html`<${EmptyState} title="Could not load this">${error.message} ${isRetried && "This page keeps trying."}<//>`;
}

// Marks data whose refresh failed. Hidden while the worker is offline, since Warnings reports that.
export const StaleNotice = ({ error }) =>
  error && !session.offline ? html`<p class="note" role="status"><span class="bad">Not up to date.</span> ${error.message}</p>` : null;

// A tooltip beside the horizontal position `anchor`, kept inside its positioned ancestor.
export function Tooltip({ anchor, top, children }) {
  const element = useRef();
  useLayoutEffect(() => {
    const { offsetParent, offsetWidth, style } = element.current;
    const maxLeft = (offsetParent?.clientWidth ?? 0) - offsetWidth;
    const left = anchor + TOOLTIP_GAP_PIXELS <= maxLeft ? anchor + TOOLTIP_GAP_PIXELS : anchor - TOOLTIP_GAP_PIXELS - offsetWidth;
    style.left = `${Math.max(Math.min(left, maxLeft), 0)}px`;
  });
  return html`<div class="readout" ref=${element} style=${top === undefined ? {} : { top: `${top}px` }}>${children}</div>`;
}

export const Meter = ({ share, marker, variant = "" }) => html`
  <span class="meter ${variant}" aria-hidden="true">
    <i style=${{ width: `${100 * Math.min(Math.max(share || 0, 0), 1)}%` }}></i>
    ${marker > 0 && html`<b style=${{ left: `${100 * Math.min(marker, 1)}%` }}></b>`}
  </span>`;

export const ArrayProgress = ({ array }) => html`
  <span class="gauge">
    <${Meter} share=${array.finished / array.count} variant="work" />${formatNumber(array.finished)} of ${formatNumber(array.count)} finished
    ${array.failed > 0 && html`<span class="bad">${formatNumber(array.failed)} failed</span>`}
  </span>`;

// `rows` are {label, value, share}, with optional `href` and `variant`.
export const BarList = ({ rows }) => html`
  <ul class="bars">
    ${rows.map(({ label, value, share, href, variant }) => html`
      <li>
        ${href ? html`<a href=${href}>${label}</a>` : html`<span>${label}</span>`}
        <strong>${value}</strong>
        <${Meter} share=${share} variant=${variant} />
      </li>`)}
  </ul>`;

export const DescriptionList = ({ items }) => html`
  <dl class="description-list">
    ${items.filter(([, value]) => value).map(([name, value]) => html`<div><dt>${name}</dt><dd>${value}</dd></div>`)}
  </dl>`;

export const SegmentedControl = ({ label, options, selected, onSelect }) => html`
  <div class="choice" role="group" aria-label=${label}>
    ${options.map(([value, text]) => html`
      <button type="button" aria-pressed=${String(value === selected)} onClick=${() => onSelect(value)}>${text}</button>`)}
  </div>`;

// Each of `columns` is [title, renderCell, className]. `id` names the field that is a row's key.
export const Table = ({ label, columns, rows, id }) => html`
  <div class="scroller" tabindex="0" role="region" aria-label=${label}>
    <table>
      <thead><tr>${columns.map(([title, , className]) => html`<th scope="col" class=${className} title=${getDefinition(title)}>${title}</th>`)}</tr></thead>
      <tbody>
        ${rows.map((row, index) => html`
          <tr key=${id ? row[id] : index}>${columns.map(([, renderCell, className]) => html`<td class=${className}>${renderCell(row) ?? PLACEHOLDER}</td>`)}</tr>`)}
      </tbody>
    </table>
  </div>`;

// Applies the filter `changes` and resets the pagination.
export const setFilter = (changes, options) => updateQuery({ ...changes, cursors: "", find: "" }, options);

export function SearchInput({ label, text = "", focused }) {
  const [input, timer, submittedText] = [useRef(), useRef(), useRef()];
  useLayoutEffect(() => {
    if (text === submittedText.current) return; // this change came from typing, which may have continued since
    clearTimeout(timer.current);
    input.current.value = submittedText.current = text;
  }, [text]);
  useEffect(() => {
    if (focused) setTimeout(() => input.current?.focus());
    return () => clearTimeout(timer.current);
  }, []);
  function handleInput() {
    clearTimeout(timer.current);
    timer.current = setTimeout(() => {
      const [previous, q] = [submittedText.current, input.current.value.trim()];
      submittedText.current = q;
      if (q !== previous) setFilter({ q }, { replace: Boolean(previous && q) });
    }, 150);
  }
  return html`
    <label class="search">
      <input ref=${input} type="search" maxlength="200" aria-label=${label} placeholder=${label} onInput=${handleInput} />
      <kbd aria-hidden="true">/</kbd>
    </label>`;
}

// Polls one page of the list `field`. The URL holds the cursors up to this page, joined by tabs, which no name contains.
export function usePage(field, query, size = 50, intervalMs = undefined) {
  const cursors = getRoute().query.cursors?.split("\t") ?? [];
  return { field, cursors, response: usePolling(field, { ...query, limit: size, after: cursors.at(-1) }, intervalMs) };
}

export function PaginatedList({ field, query, size, intervalMs, ...props }) {
  return html`<${PageView} ...${usePage(field, query, size, intervalMs)} ...${props} />`;
}

export function PageView({ field, cursors, response, empty, children }) {
  const setCursors = (newCursors) => updateQuery({ cursors: newCursors.join("\t"), find: "" });
  const next = response.data?.next;
  return html`
    <${AsyncContent} response=${response}>${(data) => (data[field].length ? children(data) : empty)}<//>
    ${(next || cursors.length > 0) && html`
      <nav class="pages" aria-label="Pages">
        ${cursors.length > 1 && html`<button type="button" onClick=${() => setCursors([])}>First</button>`}
        <button type="button" disabled=${!cursors.length} onClick=${() => setCursors(cursors.slice(0, -1))}>Previous</button>
        <span>Page ${cursors.length + 1}</span>
        <button type="button" disabled=${!next || next === cursors.at(-1)} onClick=${() => setCursors([...cursors, next])}>Next</button>
      </nav>`}`;
}
