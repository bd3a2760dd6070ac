// The node heat map: labelled tiles for up to MAX_TILES nodes, otherwise one canvas for each region.

import { html, useLayoutEffect, useRef, useState } from "./vendor/preact-htm.min.js";
import { getThemeColor } from "./chart.js";
import { PLACEHOLDER, formatCount } from "./format.js";
import { Tooltip } from "./components.js";
import { buildLink, useEvent } from "./session.js";

const MAX_TILES = 96;
const COLOR_LEVEL_COUNT = 6;
// [index, label] of each numeric column in a row of /fleet.
export const FLEET_COLUMNS = [[2, "CPU load"], [3, "Forecast peak"], [4, "CPU allocated"], [5, "Memory allocated"], [6, "GPU allocated"]];

function getHeatClass(row, columnIndex) {
  if (row[1] === "down" || row[1] === "silent") return "heat-down";
  if (row[columnIndex] === null) return "heat-none";
  return `heat-${Math.min(Math.max(Math.floor((row[columnIndex] * COLOR_LEVEL_COUNT) / 100), 0), COLOR_LEVEL_COUNT - 1)}`;
}

const formatCellValue = (row, columnIndex) => [row[1] !== "up" && row[1], row[columnIndex] !== null && `${row[columnIndex]}%`].filter(Boolean).join(", ") || PLACEHOLDER;

export function HeatMap({ regions, columnIndex }) {
  const nodeCount = regions.reduce((sum, region) => sum + region.nodes.length, 0);
  const Cells = nodeCount > MAX_TILES ? NodeCanvas : NodeTiles;
  const cellSize = nodeCount > 5000 ? 9 : nodeCount > 1200 ? 13 : 20;
  return html`
    <div class="heatmap ${Cells === NodeTiles ? "tiled" : ""}">
      ${regions.map(({ region, nodes }) => html`
        <div key=${region}>
          <h3>${region} <span>${formatCount(nodes.length, "node")}</span></h3>
          <${Cells} region=${region} nodes=${nodes} columnIndex=${columnIndex} cellSize=${cellSize} />
        </div>`)}
    </div>
    <div class="legend">
      <span>0%<span class="ramp">${Array.from({ length: COLOR_LEVEL_COUNT }, (_, level) => html`<i class="heat-${level}"></i>`)}</span>100%</span>
      <span><i class="swatch area heat-none"></i>No value</span>
      <span><i class="swatch area heat-down"></i>Down or silent</span>
    </div>`;
}

const NodeTiles = ({ nodes, columnIndex }) => html`
  <div class="tiles">
    ${nodes.map((row) => html`
      <a key=${row[0]} class=${getHeatClass(row, columnIndex)} href=${buildLink("node", { id: row[0] })} title=${row[0]}>
        <span>${row[0]}</span><strong>${formatCellValue(row, columnIndex)}</strong>
      </a>`)}
  </div>`;

function NodeCanvas({ region, nodes, columnIndex, cellSize }) {
  const [container, canvas] = [useRef(), useRef()];
  const [width, setWidth] = useState(0);
  const [activeIndex, setActiveIndex] = useState(null);
  const theme = useEvent("theme");
  const columnCount = Math.max(Math.floor(width / cellSize), 1);
  const height = Math.ceil(nodes.length / columnCount) * cellSize;
  const getCellOrigin = (index) => [(index % columnCount) * cellSize, Math.floor(index / columnCount) * cellSize];

  useLayoutEffect(() => {
    const observer = new ResizeObserver(([entry]) => requestAnimationFrame(() => setWidth(entry.contentRect.width)));
    observer.observe(container.current);
    setWidth(container.current.clientWidth);
    return () => observer.disconnect();
  }, []);
  useLayoutEffect(() => {
    if (!width) return;
    Object.assign(canvas.current, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const [context, colorCache, fillSize] = [canvas.current.getContext("2d"), {}, cellSize - (cellSize > 10 ? 2 : 1)];
    context.scale(devicePixelRatio, devicePixelRatio);
    nodes.forEach((row, index) => {
      const heatClass = getHeatClass(row, columnIndex);
      context.fillStyle = colorCache[heatClass] ??= getThemeColor(heatClass);
      context.fillRect(...getCellOrigin(index), fillSize, fillSize);
    });
  }, [nodes, columnIndex, width, cellSize, theme]);

  const getIndexAtPointer = ({ offsetX, offsetY }) =>
    offsetX < columnCount * cellSize ? Math.floor(offsetY / cellSize) * columnCount + Math.floor(offsetX / cellSize) : null;
  const openNode = (index) => nodes[index] && location.assign(buildLink("node", { id: nodes[index][0] }));
  function handleKeyDown(event) {
    if (event.key === "Enter") openNode(activeIndex);
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[event.key];
    if (!step) return;
    event.preventDefault();
    setActiveIndex((previous) => Math.min(Math.max((previous ?? 0) + step, 0), nodes.length - 1));
  }

  const [row, [left, top]] = [nodes[activeIndex], getCellOrigin(activeIndex)];
  return html`
    <div class="cells" ref=${container}>
      <canvas ref=${canvas} tabindex="0" role="application" style=${{ height: `${width ? height : 0}px` }}
        aria-label="Nodes in ${region}. The arrow keys choose one, and Enter opens it."
        onPointerMove=${(event) => setActiveIndex(getIndexAtPointer(event))} onPointerLeave=${() => setActiveIndex(null)}
        onFocus=${() => setActiveIndex((previous) => previous ?? 0)} onBlur=${() => setActiveIndex(null)}
        onClick=${(event) => openNode(getIndexAtPointer(event))} onKeyDown=${handleKeyDown}></canvas>
      <div aria-live="polite">
        ${row && html`
          <i class="ring" style=${{ left: `${left}px`, top: `${top}px`, width: `${cellSize - 1}px`, height: `${cellSize - 1}px` }}></i>
          <${Tooltip} anchor=${left + cellSize / 2} top=${top}><strong>${row[0]}</strong>${formatCellValue(row, columnIndex)}<//>`}
      </div>
    </div>`;
}
