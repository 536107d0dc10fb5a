-- Forwards each MR, CR and DX series to kneemetry, and retries until kneemetry has stored it. kneemetry skips whatever
-- it cannot measure, and its own results have other modalities, so the modality is a sufficient filter.
--
-- Every transfer is an asynchronous Orthanc job, because a callback holds a lock that each HTTP request needs.
local MODALITIES = { MR = true, CR = true, DX = true }
local DESTINATION = 'kneemetry'
local QUIET_SECONDS = 5 -- A series is sent, on one association, after this time without a new instance.
local MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 5, 300
local MAX_TIMER_SECONDS = 15 -- Orthanc's shutdown waits for a running timer.

-- A batch is { series_id, instance_ids, due_at, failure_count, partial_failure_count }.
local batches = {}
local running_batch, running_job_id
local paused_until = 0
local has_heartbeat, is_timer_running, timer_instance_id = false, false, nil

local function parse_response(body)
  return body and ParseJson(body)
end

-- The queue file lists the Orthanc IDs of the series that have a batch, so that they are sent after a restart.
local function get_queue_path()
  local configuration = GetOrthancConfiguration()
  return (configuration.IndexDirectory or configuration.StorageDirectory or 'OrthancStorage') .. '/kneemetry-queue'
end

local function save_queue()
  local lines, path = {}, get_queue_path()
  for index, batch in ipairs(batches) do
    lines[index] = batch.series_id .. '\n'
  end
  local file = io.open(path .. '.new', 'w')
  if not (file and file:write(table.concat(lines)) and file:close() and os.rename(path .. '.new', path)) then
    print('Cannot write ' .. path .. ': unsent series will be lost if Orthanc restarts.')
  end
end

local function add_batch(series_id, instance_ids)
  local batch = { series_id = series_id, instance_ids = instance_ids, due_at = 0 }
  batch.failure_count, batch.partial_failure_count = 0, 0
  table.insert(batches, batch)
  return batch
end

local function remove_batch(batch)
  for index = #batches, 1, -1 do
    if batches[index] == batch then
      table.remove(batches, index)
    end
  end
  save_queue()
end

-- Restricts instance_ids to the instances that still exist; nil means all instances of the series.
-- Returns false if Orthanc's database fails, which bulk-content distinguishes from a deleted series.
local function refresh_batch(batch)
  local request = DumpJson({ Resources = { batch.series_id } }, true)
  local resources = parse_response(RestApiPost('/tools/bulk-content', request))
  if not resources then
    return false
  end
  local stored_ids, is_stored, remaining_ids = resources[1] and resources[1].Instances or {}, {}, {}
  for _, id in ipairs(stored_ids) do
    is_stored[id] = true
  end
  for _, id in ipairs(batch.instance_ids or stored_ids) do
    if is_stored[id] then
      table.insert(remaining_ids, id)
      is_stored[id] = false
    end
  end
  batch.instance_ids = remaining_ids
  return true
end

local function schedule_retry(batch)
  local delay = math.min(MIN_RETRY_SECONDS * 2 ^ batch.failure_count, MAX_RETRY_SECONDS)
  batch.failure_count, batch.due_at = batch.failure_count + 1, os.time() + delay
  paused_until = os.time() + MIN_RETRY_SECONDS
end

-- A job stops at its first failure. Rotation skips a refused first instance, and bisection isolates a later one.
local function isolate_failure(batch, job)
  local ids = batch.instance_ids
  if not job or job.Progress == 0 then
    table.insert(ids, table.remove(ids, 1))
    return
  end
  batch.partial_failure_count = batch.partial_failure_count + 1
  if batch.partial_failure_count > 1 and #ids > 1 then -- The first may have been a restart of kneemetry.
    local half = add_batch(batch.series_id, {})
    for _ = 1, math.floor(#ids / 2) do
      table.insert(half.instance_ids, table.remove(ids))
    end
    batch.failure_count, half.failure_count, half.partial_failure_count = 1, 1, 1
  end
end

-- Returns the due batch with the fewest failures, so that undeliverable ones do not delay the others.
local function find_next_batch()
  local next_batch
  for _, batch in ipairs(batches) do
    if batch.due_at <= os.time() and (not next_batch or batch.failure_count < next_batch.failure_count) then
      next_batch = batch
    end
  end
  return next_batch
end

local function submit_next_batch()
  while not running_batch and os.time() >= paused_until do
    local batch = find_next_batch()
    if not batch then
      return
    elseif not refresh_batch(batch) then
      schedule_retry(batch)
    elseif #batch.instance_ids == 0 then
      remove_batch(batch)
    else
      local request = DumpJson({ Resources = batch.instance_ids, Synchronous = false }, true)
      local job = parse_response(RestApiPost('/modalities/' .. DESTINATION .. '/store', request))
      if job then
        running_batch, running_job_id = batch, job.ID
      else
        schedule_retry(batch)
      end
    end
  end
end

-- Orthanc before 1.11.1 has no OnHeartBeat, so a job that sleeps is the timer. Only OnStoredInstance can start one.
local function start_timer(instance_id)
  local seconds = MAX_TIMER_SECONDS
  for _, batch in ipairs(batches) do
    seconds = math.min(seconds, batch.due_at - os.time() - QUIET_SECONDS) -- The job ends 5 s after its last operation.
  end
  CallSystem(instance_id, 'sh', { '-c', string.format('sleep %d', math.max(math.floor(seconds), 0)) })
  is_timer_running = true
end

-- Storing an instance that Orthanc already has calls OnStoredInstance.
local function request_timer()
  for _, batch in ipairs(batches) do
    local instance_id = refresh_batch(batch) and batch.instance_ids[1]
    local file = instance_id and RestApiGet('/instances/' .. instance_id .. '/file')
    if file and RestApiPost('/instances', file) then
      timer_instance_id = instance_id
      return
    end
  end
end

local function process_queue()
  submit_next_batch()
  if not (has_heartbeat or running_batch or is_timer_running or timer_instance_id) then
    request_timer()
  end
end

local function enqueue_instance(instance_id)
  local instance, open_batch = parse_response(RestApiGet('/instances/' .. instance_id)), nil
  if not instance then
    return
  end
  for _, batch in ipairs(batches) do
    if batch.series_id == instance.ParentSeries and batch ~= running_batch then
      open_batch = open_batch or batch
    end
  end
  if not open_batch then
    open_batch = add_batch(instance.ParentSeries, {})
    save_queue()
  end
  if open_batch.instance_ids then
    table.insert(open_batch.instance_ids, instance_id)
  end
  open_batch.due_at = os.time() + QUIET_SECONDS
end

local function finish_job(job_id, has_succeeded)
  if job_id ~= running_job_id then
    is_timer_running = false -- If this was another job, the only effect is a redundant timer.
  elseif has_succeeded then
    remove_batch(running_batch)
  else
    isolate_failure(running_batch, parse_response(RestApiGet('/jobs/' .. job_id)))
    schedule_retry(running_batch)
    print('Series ' .. running_batch.series_id .. ' has not reached ' .. DESTINATION .. ', and will be retried.')
  end
  if job_id == running_job_id then
    running_batch, running_job_id = nil, nil
  end
  process_queue()
end

function Initialize()
  local file, is_queued = io.open(get_queue_path()), {}
  if file then
    for series_id in file:lines() do
      is_queued[series_id] = is_queued[series_id] or add_batch(series_id, nil)
    end
    file:close()
  end
  process_queue()
end

function OnStoredInstance(instance_id, tags, _, origin)
  if instance_id == timer_instance_id and origin.RequestOrigin == 'Lua' then
    timer_instance_id = nil
  elseif MODALITIES[tags.Modality] then
    enqueue_instance(instance_id)
  end
  if #batches > 0 and not (has_heartbeat or is_timer_running) then
    start_timer(instance_id)
  end
end

function OnJobSuccess(job_id)
  finish_job(job_id, true)
end

function OnJobFailure(job_id)
  finish_job(job_id, false)
end

function OnHeartBeat()
  has_heartbeat = true
  local is_ok, message = pcall(process_queue) -- An error in this thread would terminate Orthanc.
  if not is_ok then
    print(message)
  end
end
