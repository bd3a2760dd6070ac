// A time series chart built on uPlot, with a legend and a tooltip that follows the pointer or the arrow keys.

import { html, useLayoutEffect, useRef, useState } from "./vendor/preact-htm.min.js";
import { formatDateTime, formatDay, formatTimeOfDay } from "./format.js";
import { Tooltip } from "./components.js";
import { useEvent } from "./session.js";

export const getThemeColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const getTranslucentColor = (name, opacity) => getThemeColor(name) + Math.round(255 * opacity).toString(16).padStart(2, "0");
export const buildTimeAxis = (start, step, length) => Array.from({ length }, (_, index) => start + index * step);
export const buildNullArray = (length) => Array(length).fill(null);

// A series is {label, values, color}. Optional keys: `fill` (opacity), `dashed`, `width`, `stepped`, `isHidden` (omitted
// from the legend and tooltip), `fillToIndex` (the series that bounds its filled band) and `side` (uses the right axis).
// `readoutValues` replace `values` in the tooltip of a stacked series. `details` are [label, values], for the tooltip only.
// `axis` and `side` are {format, formatTick, range}. `spans` are shaded [start, end] intervals; `markers` are [time, label].
export function Chart(props) {
  const { label, x, series, height = 220, legend = true } = props;
  const [container, plot, propsRef] = [useRef(), useRef(), useRef()];
  const [index, setIndex] = useState(null);
  const theme = useEvent("theme");
  propsRef.current = props;
  const data = [x, ...series.map((entry) => entry.values)];

  useLayoutEffect(() => {
    const getSize = () => ({ width: container.current?.clientWidth || 300, height });
    plot.current = new uPlot({ ...getSize(), ...buildPlotOptions(propsRef, setIndex) }, data, container.current);
    const observer = new ResizeObserver(() => requestAnimationFrame(() => container.current && plot.current.setSize(getSize())));
    observer.observe(container.current);
    return () => {
      observer.disconnect();
      plot.current.destroy();
    };
  }, [theme, height, series.map((entry) => entry.label + entry.color).join()]);
  useLayoutEffect(() => plot.current.setData(data), [x, series, props.spans]);

  function handleKeyDown(event) {
    const stepCount = event.shiftKey ? 8 : 1;
    const currentIndex = index ?? Math.max(x.findIndex((time) => time >= props.markers?.[0]?.[0]), 0);
    const targetIndex = { ArrowLeft: currentIndex - stepCount, ArrowRight: currentIndex + stepCount, Home: 0, End: x.length - 1 }[event.key];
    if (targetIndex === undefined) return;
    event.preventDefault();
    plot.current.setCursor({ left: plot.current.valToPos(x[Math.min(Math.max(targetIndex, 0), x.length - 1)], "x"), top: 1 });
  }

  return html`
    <figure class="chart" tabindex="0" aria-label="${label}. The arrow keys read its values." onKeyDown=${handleKeyDown}
      onBlur=${() => plot.current.setCursor({ left: -10, top: -10 })}>
      <div ref=${container}></div>
      <div aria-live="polite">${index !== null && index < x.length && html`<${Readout} ...${props} index=${index} plot=${plot.current} />`}</div>
      ${legend && html`<${Legend} series=${series.filter((entry) => !entry.isHidden)} />`}
    </figure>`;
}

const Swatch = ({ series }) => html`
  <i class="swatch ${series.dashed ? "dashed" : series.width === 0 || series.stepped ? "area" : ""}"
    style=${{ color: `var(--${series.color})`, opacity: series.width === 0 ? series.fill + 0.1 : 1 }}></i>`;

export const Legend = ({ series }) => html`
  <figcaption class="legend">${series.map((entry) => html`<span><${Swatch} series=${entry} />${entry.label}${entry.side && " (right axis)"}</span>`)}</figcaption>`;

function Readout({ x, series, details = [], axis, side, index, plot }) {
  const left = plot.valToPos(x[index], "x") + plot.bbox.left / devicePixelRatio;
  const formatValue = (entry) => (entry.side ? side : axis).format((entry.readoutValues ?? entry.values)[index]);
  return html`
    <${Tooltip} anchor=${left}>
      <strong>${formatDateTime(x[index])} UTC</strong>
      ${series.filter((entry) => !entry.isHidden && entry.values[index] != null).map((entry) => html`
        <div>
          <${Swatch} series=${entry} />${entry.label}
          <b>${formatValue(entry)}${entry.fillToIndex !== undefined && ` to ${formatValue(series[entry.fillToIndex])}`}</b>
        </div>`)}
      ${details.map(([label, values]) => html`<div>${label}<b>${axis.format(values[index])}</b></div>`)}
    <//>`;
}

function buildPlotOptions(propsRef, setIndex) {
  const { series, side } = propsRef.current;
  const font = `11px ${getComputedStyle(document.body).fontFamily}`;
  const axisDefaults = { font, stroke: getThemeColor("muted"), ticks: { show: false }, grid: { stroke: getThemeColor("border"), width: 1 } };
  const buildValueAxis = (name) => ({
    ...axisDefaults,
    scale: name,
    space: 28,
    values: (_, ticks) => ticks.map((tick) => (propsRef.current[name].formatTick ?? propsRef.current[name].format)(tick)),
    size: (_, labels) => 12 + 6.5 * Math.max(2, ...(labels ?? []).map((text) => text.length)),
  });
  const buildScale = (name) => ({ range: (_, low, high) => (propsRef.current[name].range ?? getZeroBasedRange)(low ?? 0, high ?? 1) });
  return {
    padding: [18, side ? 0 : 14, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false, y: false }, points: { show: false } },
    tzDate: (time) => uPlot.tzDate(new Date(time * 1000), "Etc/UTC"),
    scales: { axis: buildScale("axis"), ...(side && { side: buildScale("side") }) },
    axes: [
      { ...axisDefaults, size: 26, space: 64, grid: { show: false }, values: (_, ticks) => ticks.map((time) => (time % 86400 ? formatTimeOfDay(time) : formatDay(time))) },
      buildValueAxis("axis"),
      ...(side ? [{ ...buildValueAxis("side"), side: 1, grid: { show: false }, stroke: getThemeColor("work") }] : []),
    ],
    series: [{}, ...series.map(buildPlotSeries)],
    bands: series.flatMap((entry, index) => (entry.fillToIndex === undefined ? [] : { series: [entry.fillToIndex + 1, index + 1], fill: getTranslucentColor(entry.color, entry.fill) })),
    hooks: {
      drawClear: [(plot) => drawSpans(plot, propsRef.current.spans ?? [])],
      draw: [(plot) => drawMarkers(plot, propsRef.current.markers ?? [], font)],
      setCursor: [(plot) => setIndex(plot.cursor.idx ?? null)],
    },
  };
}

const getZeroBasedRange = (low, high) => [Math.min(1.08 * low, 0), high > 0 ? 1.08 * high : 1];

const buildPlotSeries = (entry) => ({
  scale: entry.side ? "side" : "axis",
  stroke: entry.width === 0 ? "#0000" : getThemeColor(entry.color),
  width: entry.width || 2,
  dash: entry.dashed ? [5 * devicePixelRatio, 4 * devicePixelRatio] : undefined,
  fill: entry.fill && entry.fillToIndex === undefined ? getTranslucentColor(entry.color, entry.fill) : undefined,
  paths: entry.stepped ? uPlot.paths.stepped({ align: 1 }) : undefined,
  points: { show: false },
});

function drawSpans(plot, spans) {
  const { ctx, bbox } = plot;
  const toClampedPosition = (time) => Math.min(Math.max(plot.valToPos(time, "x", true), bbox.left), bbox.left + bbox.width);
  ctx.save();
  ctx.fillStyle = getTranslucentColor("work", 0.25);
  for (const [start, end] of spans) {
    if (end < plot.scales.x.min || start > plot.scales.x.max) continue;
    ctx.fillRect(toClampedPosition(start), bbox.top, Math.max(toClampedPosition(end) - toClampedPosition(start), 2), bbox.height);
  }
  ctx.restore();
}

function drawMarkers(plot, markers, font) {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.font = font.replace("11px", `${11 * devicePixelRatio}px`);
  [ctx.fillStyle, ctx.textBaseline] = [getThemeColor("muted"), "bottom"];
  for (const [index, [time, label]] of markers.entries()) {
    if (time < plot.scales.x.min || time > plot.scales.x.max) continue;
    const left = Math.round(plot.valToPos(time, "x", true));
    ctx.textAlign = markers.length === 1 ? "center" : index ? "left" : "right";
    ctx.fillRect(left, bbox.top, devicePixelRatio, bbox.height);
    ctx.fillText(label, left, bbox.top - 3 * devicePixelRatio);
  }
  ctx.restore();
}
