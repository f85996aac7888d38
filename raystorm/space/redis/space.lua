-- Everything that must happen at one moment. ARGV[1] names the entry point.
--
-- Keys, each after "raystorm:":
--   format               the layout's version
--   writes               hash: how many writes each life of the server has had
--   records:BUCKET       hash of values, beside keys:BUCKET, which sorts their keys
--   spans:LOG            hash: "start end bytes" for each partition
--   segments:N:LOG       sorted set of "end rows width bytes", by end offset
--   payloads:N:LOG       hash: each segment's payload, by end offset
--   tables               hash: each table's name, by its name in lower case
--   rows:TABLE           sorted set of keys, beside columns:TABLE, the set of its columns
--   cells:TABLE:COLUMN   hash: a cell for each key

local CHUNK_KEYS = 4000

local function call(command, key, ...)
  return redis.call(command, 'raystorm:' .. key, ...)
end

local function numbers(text)
  local found = {}
  for digits in string.gmatch(text, '%d+') do found[#found + 1] = tonumber(digits) end
  return unpack(found)
end

-- Left to Redis 7.2, the number 100000000 would name the field "1e+8".
local function field(offset)
  return string.format('%d', offset)
end

local function span(log, partition)
  return numbers(call('HGET', 'spans:' .. log, partition) or '0 0 0')
end

local function set_span(log, partition, start, stop, held)
  call('HSET', 'spans:' .. log, partition, string.format('%d %d %d', start, stop, held))
end

local function info(section, name)
  return string.match(redis.call('INFO', section), name .. ':(%w+)')
end

-- The steps of a write. Redis undoes nothing, so those that refuse come before any that writes.
local steps = {}

function steps.guard(bucket, key, value)
  if call('HGET', 'records:' .. bucket, key) ~= (value or false) then return 0 end
end

function steps.room(log, most_held)
  local held = 0
  for _, text in ipairs(call('HVALS', 'spans:' .. log)) do held = held + select(3, numbers(text)) end
  if held > tonumber(most_held) then return held end
end

function steps.name(folded, table)
  if (call('HGET', 'tables', folded) or table) ~= table then return 0 end
end

function steps.call(...) call(...) end

function steps.clear(bucket, low, high)
  for _, key in ipairs(call('ZRANGEBYLEX', 'keys:' .. bucket, low, high)) do
    call('HDEL', 'records:' .. bucket, key)
  end
  call('ZREMRANGEBYLEX', 'keys:' .. bucket, low, high)
end

function steps.append(log, partition, rows, width, payload)
  local start, stop, held = span(log, partition)
  local place = partition .. ':' .. log
  stop = stop + rows
  local entry = string.format('%d %d %d %d', stop, rows, width, #payload)
  call('ZADD', 'segments:' .. place, stop, entry)
  call('HSET', 'payloads:' .. place, field(stop), payload)
  set_span(log, partition, start, stop, held + #payload)
end

function steps.trim(log, partition, before)
  local start, stop, held = span(log, partition)
  local place = partition .. ':' .. log
  before = math.min(tonumber(before or stop), stop)
  if before <= start then return end
  for _, entry in ipairs(call('ZRANGEBYSCORE', 'segments:' .. place, 0, before)) do
    local ends, _, _, bytes = numbers(entry)
    call('HDEL', 'payloads:' .. place, field(ends))
    held = held - bytes
  end
  call('ZREMRANGEBYSCORE', 'segments:' .. place, 0, before)
  set_span(log, partition, before, stop, held)
end

function steps.each_column(command, table, ...)
  for _, column in ipairs(call('SMEMBERS', 'columns:' .. table)) do
    call(command, 'cells:' .. table .. ':' .. column, ...)
  end
end

local entries = {}

function entries.greet(format)
  if call('EXISTS', 'format') == 0 then call('SET', 'format', format) end
  return {
    call('GET', 'format'), info('memory', 'maxmemory'), info('memory', 'maxmemory_policy'),
    info('persistence', 'aof_enabled'),
  }
end

-- ARGV: the life and the count that the caller's last write gave, then each step's name, number
-- of arguments and arguments.
function entries.write()
  local life, seen_life = info('server', 'run_id'), ARGV[2]
  if seen_life ~= '' then
    local is_lost = tonumber(call('HGET', 'writes', seen_life) or 0) < tonumber(ARGV[3])
    -- The caller's own writes may be in a snapshot that lacks later ones which it relies on.
    if is_lost or (life ~= seen_life and info('persistence', 'aof_enabled') == '0') then
      return {'lost', 0, 0}
    end
  end
  local at, index = 4, 0
  while at <= #ARGV do
    local last = at + 1 + ARGV[at + 1]
    local refusal = steps[ARGV[at]](unpack(ARGV, at + 2, last))
    if refusal then return {'refused', index, refusal} end
    at, index = last + 1, index + 1
  end
  return {'done', life, call('HINCRBY', 'writes', life, 1)}
end

function entries.scan(bucket, low, high)
  local found = {}
  for index, key in ipairs(call('ZRANGEBYLEX', 'keys:' .. bucket, low, high)) do
    found[index] = {key, call('HGET', 'records:' .. bucket, key)}
  end
  return found
end

function entries.sizes(bucket)
  local found = {}
  for index, key in ipairs(call('HKEYS', 'records:' .. bucket)) do
    found[index] = {key, call('HSTRLEN', 'records:' .. bucket, key)}
  end
  return found
end

function entries.segments(log, partition, offset, max_rows, max_bytes)
  local start, stop, held = span(log, partition)
  local place, found = partition .. ':' .. log, {}
  offset, max_bytes = tonumber(offset), tonumber(max_bytes)
  local at, wanted = offset, offset + max_rows
  while start <= at and at < stop and (at == offset or (at < wanted and max_bytes > 0)) do
    local entry = call('ZRANGEBYSCORE', 'segments:' .. place, at + 1, '+inf', 'LIMIT', 0, 1)[1]
    local ends, rows, width, bytes = numbers(entry)
    found[#found + 1] = {ends, rows, width, call('HGET', 'payloads:' .. place, field(ends))}
    at, max_bytes = ends, max_bytes - bytes
  end
  return {{start, stop, held}, found}
end

-- ARGV: the table, the index of the last row wanted, then the columns.
function entries.rows(table, last)
  local keys, chunks = call('ZRANGE', 'rows:' .. table, 0, last), {}
  for first = 1, #keys, CHUNK_KEYS do
    local chunk = {}
    for at = 4, #ARGV do
      local cells = 'cells:' .. table .. ':' .. ARGV[at]
      chunk[at - 3] = call('HMGET', cells, unpack(keys, first, math.min(first + CHUNK_KEYS - 1, #keys)))
    end
    chunks[#chunks + 1] = chunk
  end
  return chunks
end

return entries[ARGV[1]](unpack(ARGV, 2, math.min(#ARGV, 6)))
