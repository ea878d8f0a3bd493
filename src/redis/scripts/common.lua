-- Goes before every script. KEYS[1] is the log of purges, a sorted set:
--
--   'h' or 's', '#', label    a hard or soft purge by label    its number
--   'h' or 's', '/', prefix   a purge by prefix                minus its number
--   'head'                    the number of the last purge     minus that
--   'floor'                   no earlier stamp can be checked  minus that
--   'born'                    the head when the log began      minus that
--   'prefixes'                the last purge by prefix         minus that
--
-- It is one key so that eviction takes all of it or none. A lease, and the record that it leaves,
-- are stamped with the head when the lease began, and are void once a later purge covers them.

local LOG = KEYS[1]
local LOG_LIFE = 86400000
local PART = 16

---@param number number
---@return string
local function digits(number)
  return string.format('%.0f', number)
end

---@return number microseconds
local function now()
  local time = redis.call('TIME')
  return time[1] * 1000000 + time[2]
end

--- Begins a log, and so voids all that an earlier one vouched for.
---@param above number
---@return number head, number floor, number prefixes, number born
local function begin_log(above)
  local head = math.max(now(), above + 1)
  local score = digits(-head)
  redis.call('DEL', LOG)
  redis.call('ZADD', LOG, score, 'head', score, 'floor', score, 'born', 0, 'prefixes')
  redis.call('PEXPIRE', LOG, LOG_LIFE)
  return head, head, 0, head
end

---@return number head, number floor, number prefixes, number born
local function open_log()
  -- A full Redis checks only a script's first write. This one passes, so purges and leases go on.
  redis.pcall('ZREM', LOG, '')
  local meta = redis.pcall('ZMSCORE', LOG, 'head', 'floor', 'prefixes', 'born')
  if not (meta[1] and meta[2] and meta[3] and meta[4]) then
    return begin_log(0)
  end
  return -meta[1], -meta[2], -meta[3], -meta[4]
end

--- The last hard and soft purges that cover any of `labels`: each a count of parts, then the parts.
---@param labels string
---@return number hard, number soft
local function last_purges(labels)
  local hard, soft = 0, 0
  local function check(label)
    local found = redis.call('ZMSCORE', LOG, 'h#' .. label, 's#' .. label)
    hard = math.max(hard, tonumber(found[1]) or 0)
    soft = math.max(soft, tonumber(found[2]) or 0)
  end
  check('')
  local at = 1
  while at <= #labels do
    local parts = string.byte(labels, at)
    for part = 1, parts do
      check(string.sub(labels, at + 1, at + part * PART))
    end
    at = at + 1 + parts * PART
  end
  return hard, soft
end

