// Formatting of numbers and times. All times are UTC, as in the scheduler's reasons.

export const PLACEHOLDER = "–";
const numberFormats = new Map();

export function formatNumber(value, fractionDigits = 0, minDigits = 0) {
  if (value == null) return PLACEHOLDER;
  const key = `${fractionDigits}/${minDigits}`;
  if (!numberFormats.has(key)) {
    const options = { maximumFractionDigits: fractionDigits, minimumFractionDigits: minDigits, signDisplay: "negative" };
    numberFormats.set(key, new Intl.NumberFormat("en-US", options));
  }
  return numberFormats.get(key).format(value).replace("-", "−");
}

export const formatCompact = (value) => formatNumber(value, Math.abs(value) >= 100 ? 0 : Math.abs(value) >= 10 ? 1 : Math.abs(value) >= 0.1 ? 2 : 4);
export const formatPercent = (share, fractionDigits = 0) => (share == null ? PLACEHOLDER : `${formatNumber(100 * share, fractionDigits)}%`);
export const formatCount = (amount, noun) => `${formatNumber(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const sumValues = (values) => values.reduce((total, value) => total + value, 0);

export function formatCarbon(kg) {
  if (kg == null) return PLACEHOLDER;
  const magnitude = Math.abs(kg);
  if (magnitude >= 10_000) return `${formatNumber(kg / 1000, 1)} t`;
  return magnitude >= 1 || magnitude === 0 ? `${formatNumber(kg, magnitude >= 100 ? 0 : 1)} kg` : `${formatNumber(kg * 1000, magnitude < 0.01 ? 1 : 0)} g`;
}

export function formatMoney(amount, currency) {
  if (amount == null) return PLACEHOLDER;
  const magnitude = Math.abs(amount);
  const fractionDigits = magnitude >= 1000 ? 0 : magnitude >= 0.1 || magnitude === 0 ? 2 : 3;
  return `${formatNumber(amount, fractionDigits, fractionDigits)} ${currency ?? ""}`.trim();
}

export function formatBytes(amount) {
  if (amount == null) return PLACEHOLDER;
  const exponent = Math.min(Math.floor(Math.log2(Math.max(Math.abs(amount), 1)) / 10), 5);
  return `${formatNumber(amount / 1024 ** exponent, 1)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][exponent]}`;
}

export const RESOURCES = {
  cpu: { label: "CPU", unit: "cores", format: (cores) => formatNumber(cores, 2) },
  memory: { label: "Memory", unit: "memory", format: formatBytes },
  gpu: { label: "GPU", unit: "GPUs", format: (gpus) => formatNumber(gpus, 2) },
};

export function formatResources({ cpu, memory, gpu, replicas = 1 }, isVisible = Boolean) {
  const parts = [isVisible(cpu) && `${formatNumber(cpu, 2)} CPU`, isVisible(memory) && formatBytes(memory), isVisible(gpu) && `${formatNumber(gpu, 2)} GPU`];
  const perReplica = parts.filter(Boolean).join(" · ") || PLACEHOLDER;
  return replicas > 1 ? `${formatNumber(replicas)} × (${perReplica})` : perReplica;
}

export function formatDuration(seconds) {
  if (seconds >= 2 * 86400) return `${formatNumber(seconds / 86400, 1)} days`;
  const minutes = Math.round(seconds / 60);
  if (minutes >= 60) return `${Math.floor(minutes / 60)} h${minutes % 60 ? ` ${minutes % 60} min` : ""}`;
  return seconds >= 60 ? `${minutes} min` : `${Math.round(seconds)} s`;
}

export const toUnixSeconds = (time) => (typeof time === "string" ? Date.parse(time) / 1000 : time);
const toDate = (time) => new Date(toUnixSeconds(time) * 1000);
const dayFormat = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short", timeZone: "UTC" });
export const formatTimeOfDay = (time) => toDate(time).toISOString().slice(11, 16);
export const formatDay = (time) => dayFormat.format(toDate(time));
const monthFormat = new Intl.DateTimeFormat("en-GB", { month: "long", year: "numeric", timeZone: "UTC" });
export const formatMonth = (month) => monthFormat.format(new Date(`${month}-01T00:00:00Z`));
export const formatDateTime = (time) => (time == null ? PLACEHOLDER : `${formatDay(time)}, ${formatTimeOfDay(time)}`);

export function formatRelativeTime(time, now) {
  const offsetSeconds = toUnixSeconds(time) - toUnixSeconds(now);
  if (Math.abs(offsetSeconds) < 1) return "now";
  return offsetSeconds > 0 ? `in ${formatDuration(offsetSeconds)}` : `${formatDuration(-offsetSeconds)} ago`;
}

// Quotes `text` as one argument of a POSIX shell command.
export const quoteArgument = (text) => (/^[\w.:/@-]+$/.test(text) ? text : `'${text.replaceAll("'", `'"'"'`)}'`);
