import { html } from "../vendor/preact-htm.min.js";
import { formatDuration } from "../format.js";
import { Card, EmptyState, Heading, JobLink, PaginatedList, RelativeTime, Table } from "../components.js";

function ScheduleTable({ schedules, now }) {
  const columns = [
    ["Schedule", (schedule) => schedule.schedule],
    ["Cron", (schedule) => html`<code>${schedule.cron}</code> <small>${schedule.time_zone}</small>`],
    ["Next period", (schedule) => html`<${RelativeTime} time=${schedule.next_start} now=${now} />`],
    ["Window", (schedule) => schedule.window_seconds && formatDuration(schedule.window_seconds), "desktop-only"],
    ["Overlap", (schedule) => schedule.overlap, "desktop-only"],
    ["Last job", (schedule) => schedule.last_job && html`<${JobLink} id=${schedule.last_job} />`],
  ];
  return html`<${Table} label="Schedules" columns=${columns} rows=${schedules} id="schedule" />`;
}

export function SchedulesPage() {
  const empty = html`<${EmptyState} title="No schedules">Add one with <code>lowtide schedule add NAME --cron EXPRESSION -- COMMAND</code>.<//>`;
  return html`
    <${Heading} title="Schedules" description="Each submits one job for each period of its cron expression." />
    <${Card}>
      <${PaginatedList} field="schedules" query=${{}} empty=${empty}>${(data) => html`<${ScheduleTable} ...${data} />`}<//>
    <//>`;
}
