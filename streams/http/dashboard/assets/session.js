// State shared by all pages: the URL, the token, and polling of the API.

import { useEffect, useState } from "./vendor/preact-htm.min.js";

const TOKEN_STORAGE_KEY = "lowtide-token";
const REQUEST_TIMEOUT_MS = 30_000;

export const session = { pool: "default", paused: false, needsToken: false, offline: false };
const notifySessionChange = () => dispatchEvent(new Event("session"));

export function useEvent(name) {
  const [eventCount, setEventCount] = useState(0);
  useEffect(() => {
    const incrementCount = () => setEventCount((previous) => previous + 1);
    addEventListener(name, incrementCount);
    return () => removeEventListener(name, incrementCount);
  }, [name]);
  return eventCount;
}

export function setPaused(paused) {
  session.paused = paused;
  notifySessionChange();
}

// The token is stored in sessionStorage, which is cleared when the tab closes, and never appears in a URL.
export const hasToken = () => sessionStorage.getItem(TOKEN_STORAGE_KEY) !== null;

export function storeToken(token) {
  if (token === null) sessionStorage.removeItem(TOKEN_STORAGE_KEY);
  else sessionStorage.setItem(TOKEN_STORAGE_KEY, token);
  session.needsToken = token === null;
  notifySessionChange();
}

const buildSearchParams = (values) => new URLSearchParams(Object.entries(values).filter(([, value]) => value));

export function getRoute() {
  const [, page = "", query] = location.hash.match(/^#\/([^?]*)\??(.*)$/s) ?? [];
  return { page, query: Object.fromEntries(new URLSearchParams(query)) };
}

export function buildLink(page, query = {}) {
  const text = String(buildSearchParams({ pool: getRoute().query.pool, ...query }));
  return `#/${page}${text && "?"}${text}`;
}

// Merges `changes` into the URL's query. Adds a history entry unless `replace` is set.
export function updateQuery(changes, { replace = false } = {}) {
  const { page, query } = getRoute();
  location[replace ? "replace" : "assign"](buildLink(page, { ...query, ...changes }));
}

// Like useState, for a value stored in the URL parameter `name`. A value outside `allowed` is replaced by `fallback`.
export function useParameter(name, allowed, fallback = allowed[0]) {
  const value = allowed.find((option) => String(option) === getRoute().query[name]) ?? fallback;
  return [value, (selected) => updateQuery({ [name]: selected }, { replace: true })];
}

const lastUrls = new Map();
export const saveLastUrl = (page) => lastUrls.set(`${page}/${session.pool}`, location.hash);
export const getLastUrl = (page) => lastUrls.get(`${page}/${session.pool}`) ?? buildLink(page);

async function fetchJson(url, signal) {
  const headers = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(TOKEN_STORAGE_KEY)}` } : {};
  try {
    const response = await fetch(url, { headers, signal: AbortSignal.any([signal, AbortSignal.timeout(REQUEST_TIMEOUT_MS)]) });
    if (response.status === 401 && !session.needsToken) {
      session.needsToken = true;
      notifySessionChange();
    }
    const body = await response.json().catch(() => null);
    if (response.ok && body) return { data: body };
    return { error: { status: response.status, message: body?.error ?? `The worker answers ${response.status}.` } };
  } catch {
    return { error: { status: 0, message: "The worker does not answer." } };
  }
}

// Fetches `path` every `intervalMs` and returns {data, error}. The last data is kept after a transient error, and while
// the same path loads with another `query`.
export function usePolling(path, query = {}, intervalMs = 3000) {
  const url = path && `${path}?${buildSearchParams({ pool: session.pool, ...query })}`;
  const resourceKey = `${path} ${session.pool}`;
  const [state, setState] = useState({});
  useEffect(() => {
    if (!url) return undefined;
    const controller = new AbortController();
    let timer;
    let requestCount = 0;
    async function refreshData() {
      clearTimeout(timer);
      const requestId = ++requestCount;
      const { data, error } = await fetchJson(url, controller.signal);
      if (controller.signal.aborted || requestId !== requestCount) return;
      const isTransient = error && (error.status === 0 || error.status >= 500);
      setState((previous) => ({ resourceKey, url, error, data: isTransient && previous.url === url ? previous.data : data }));
      scheduleRefresh(isTransient ? Math.min(intervalMs, 2000) : intervalMs);
    }
    function scheduleRefresh(delay) {
      timer = setTimeout(() => (session.paused || document.hidden ? scheduleRefresh(250) : refreshData()), delay);
    }
    // Navigation loads new data even while paused, so the data that stays on screen is reloaded to match.
    addEventListener("hashchange", () => session.paused && refreshData(), { signal: controller.signal });
    refreshData();
    return () => {
      controller.abort();
      clearTimeout(timer);
    };
  }, [url]);
  return state.resourceKey === resourceKey ? state : {};
}

export const buildPath = (collection, name) => `${collection}/${encodeURIComponent(name)}`;
