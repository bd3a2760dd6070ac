-- Gives each job that opts in to Lowtide a short first delay, so that it does not start before `lowtide slurm` sees it.
-- The bridge replaces the delay within a poll. If the bridge is down, the job starts when the delay has passed.
--
-- Copy this file beside slurm.conf, and set JobSubmitPlugins=lua. If you already have a job_submit.lua, copy all but
-- the last two functions into it, and call lowtide_delay_job at the end of your slurm_job_submit.

local FIRST_DELAY_SECONDS = 120
-- The keys of `slurm.partitions` and `slurm.qos` in lowtide.toml, such as { batch = true }.
local PARTITIONS = {}
local QOS = {}

local function get_partition(job_desc, part_list)
    for name, partition in pairs(part_list) do
        if job_desc.partition == nil and partition.flag_default == 1 then
            return name
        end
    end
    return job_desc.partition or ""
end

local function has_opted_in(job_desc, part_list)
    if string.find(job_desc.comment or "", "lowtide:", 1, true) then
        return true
    end
    local is_batch = job_desc.script ~= nil
    return is_batch and (QOS[job_desc.qos or job_desc.default_qos or ""] or PARTITIONS[get_partition(job_desc, part_list)])
end

local function lowtide_delay_job(job_desc, part_list)
    if not has_opted_in(job_desc, part_list) then
        return
    end
    -- The marker tells the bridge whose the begin time is. Slurm shows `--begin=now` like no `--begin` at all.
    local marker = "user"
    if (job_desc.begin_time or 0) == 0 then
        local begin_time = os.time() + FIRST_DELAY_SECONDS
        job_desc.begin_time = begin_time
        marker = string.format("%d", begin_time)
    end
    local prefix = job_desc.admin_comment and job_desc.admin_comment .. " " or ""
    job_desc.admin_comment = prefix .. "lowtide:begin=" .. marker
end

function slurm_job_submit(job_desc, part_list, submit_uid)
    lowtide_delay_job(job_desc, part_list)
    return slurm.SUCCESS
end

function slurm_job_modify(job_desc, job_rec, part_list, modify_uid)
    return slurm.SUCCESS
end
