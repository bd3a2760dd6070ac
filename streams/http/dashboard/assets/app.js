// The application shell: routing, navigation, pool selection, warnings and the token form.

import { html, render, useEffect, useErrorBoundary, useRef } from "./vendor/preact-htm.min.js";
import { formatDateTime, quoteArgument } from "./format.js";
import { AsyncContent, Card, EmptyState } from "./components.js";
import { buildLink, getRoute, hasToken, saveLastUrl, session, setPaused, storeToken, useEvent, usePolling } from "./session.js";
import { Glossary } from "./terms.js";
import { GridPage } from "./pages/grid.js";
import { JobPage } from "./pages/job.js";
import { JobsPage } from "./pages/jobs.js";
import { NodePage } from "./pages/node.js";
import { NodesPage } from "./pages/nodes.js";
import { OverviewPage } from "./pages/overview.js";
import { QueuePage, QueuesPage } from "./pages/queues.js";
import { SavingsPage } from "./pages/savings.js";
import { SchedulesPage } from "./pages/schedules.js";

const TABS = new Map([["", "Overview"], ["jobs", "Jobs"], ["schedules", "Schedules"], ["nodes", "Nodes"], ["queues", "Queues"], ["grid", "Grid"], ["savings", "Savings"]]);
const PAGES = new Map(
  Object.entries({
    "": OverviewPage,
    jobs: JobsPage,
    job: JobPage,
    schedules: SchedulesPage,
    nodes: NodesPage,
    node: NodePage,
    queues: QueuesPage,
    queue: QueuePage,
    grid: GridPage,
    savings: SavingsPage,
  }),
);

function App() {
  useEvent("session");
  useEvent("hashchange");
  return session.needsToken ? html`<${TokenForm} />` : html`<${Layout} ...${getRoute()} />`;
}

function Layout({ page, query }) {
  const poolList = usePolling("pools", { pool: "" }, 10_000);
  const pools = poolList.data?.pools.map((entry) => entry.pool) ?? [];
  const isPoolKnown = query.pool || poolList.data || poolList.error;
  session.pool = query.pool ?? (pools.includes("default") ? "default" : (pools[0] ?? "default"));
  const overview = usePolling(isPoolKnown && "overview", {}, 2000);
  session.offline = Boolean(overview.data && overview.error);
  saveLastUrl(page);
  const [main, routeKey] = [useRef(), `${session.pool}/${page}/${query.id}`];
  const previousRouteKey = useRef(routeKey);
  useEffect(() => {
    document.title = [query.id ?? TABS.get(page), "Lowtide"].filter(Boolean).join(" · ");
    if (previousRouteKey.current !== routeKey && document.activeElement.tagName !== "SELECT") {
      main.current.focus({ preventScroll: true });
      scrollTo(0, 0);
    }
    previousRouteKey.current = routeKey;
  }, [routeKey]);
  const notFound = html`
    <${Card}><${EmptyState} title="No such pool">No node or job has named it. <a href="#/">Go to the overview</a>.<//><//>`;
  return html`
    <button type="button" class="skip" onClick=${() => main.current.focus()}>Skip to the content</button>
    <${Header} page=${page} pools=${pools} overview=${overview} />
    <main ref=${main} tabindex="-1">
      <${Warnings} ...${overview} showModes=${page !== ""} />
      <${AsyncContent} response=${overview} notFound=${notFound}>
        ${(data) => html`<${Page} key=${routeKey} page=${page} query=${query} overview=${data} pools=${poolList} /><${Glossary} page=${page} />`}
      <//>
    </main>
    <footer>
      <span>Times are in UTC.</span>
      <a href="openapi.json">API</a>
      ${hasToken() && html`<button type="button" onClick=${() => storeToken(null)}>Forget the token</button>`}
    </footer>`;
}

function Page({ page, ...props }) {
  const [renderError, retry] = useErrorBoundary(console.error);
  const PageComponent = PAGES.get(page);
  if (PageComponent && !renderError) return html`<${PageComponent} ...${props} />`;
  return html`
    <${Card}>
      <${EmptyState} title=${renderError ? "This page could not be drawn" : "No such page"}>
        ${renderError ? html`<button type="button" onClick=${retry}>Try again</button>` : html`<a href=${buildLink("")}>Go to the overview</a>`}
      <//>
    <//>`;
}

function Header({ page, pools, overview: { data, error } }) {
  const tab = TABS.has(page) ? page : `${page}s`;
  const state = session.paused ? "Paused" : error && error.status !== 404 ? "Offline" : "Live";
  return html`
    <header class="top">
      <a class="brand" href=${buildLink("")}><img src="assets/logo.svg" alt="" width="26" height="26" />Lowtide</a>
      <nav aria-label="Sections">
        ${[...TABS].map(([name, title]) => html`<a href=${buildLink(name)} aria-current=${name === tab ? "page" : "false"}>${title}</a>`)}
      </nav>
      <div class="tools">
        ${pools.length > 1 && html`
          <select aria-label="Pool" value=${session.pool} onChange=${(event) => location.assign(buildLink(TABS.has(tab) ? tab : "", { pool: event.target.value }))}>
            ${pools.map((pool) => html`<option value=${pool}>${pool}</option>`)}
          </select>`}
        <button type="button" class="live ${state.toLowerCase()}" title="Pause or resume updates" onClick=${() => setPaused(!session.paused)}>
          ${state}${data && html`<time>${formatDateTime(data.now)} UTC</time>`}
        </button>
        <button type="button" class="theme" aria-label="Switch between light and dark" title="Light or dark"
          onClick=${() => dispatchEvent(new Event("switch-theme"))}></button>
      </div>
    </header>`;
}

function Warnings({ data, error, showModes }) {
  const poolOption = session.pool === "default" ? "" : ` --pool ${quoteArgument(session.pool)}`;
  const warnings = data && [
    error && ["bad", error.message, `This is the pool as of ${formatDateTime(data.now)} UTC.`],
    data.shadow && ["busy", "This is a shadow.", "It shows what Lowtide would do. Nothing acts on its decisions."],
    !data.placing && ["bad", "Placement is paused.", html`No job starts until <code>lowtide switch placing on${poolOption}</code>.`],
    !data.deferring && ["wait", "Deferring is switched off.", html`No job is held for carbon or price until <code>lowtide switch deferring on${poolOption}</code>.`],
    ...Object.entries(showModes ? data.degraded : {}).map(([mode, cause]) => ["wait", `Degraded (${mode}).`, cause]),
  ];
  return html`
    <div class="warnings" role="status">
      ${warnings?.filter(Boolean).map(([variant, title, text]) => html`<p class=${variant}><strong>${title}</strong> ${text}</p>`)}
    </div>`;
}

function TokenForm() {
  const input = useRef();
  useEffect(() => input.current.focus(), []);
  function handleSubmit(event) {
    event.preventDefault();
    storeToken(input.current.value.trim());
  }
  return html`
    <main class="login">
      <form class="card" onSubmit=${handleSubmit}>
        <img src="assets/logo.svg" alt="" width="44" height="44" />
        <h1>Lowtide needs its token</h1>
        <p>It is the worker's <code>LOWTIDE_WORKER_TOKEN</code>. This tab keeps it until it closes.</p>
        <input ref=${input} type="password" aria-label="Token" placeholder="Token" required pattern=" *[!-~]+ *" autocomplete="current-password" />
        ${hasToken() && html`<p class="bad" role="alert">The worker refused that token.</p>`}
        <button class="primary">Open the dashboard</button>
      </form>
    </main>`;
}

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input, select")) return;
  event.preventDefault();
  const search = document.querySelector("input[type=search]");
  if (search) search.focus();
  else location.assign(buildLink("jobs", { find: "1" }));
});

render(html`<${App} />`, document.body.appendChild(document.createElement("div")));
