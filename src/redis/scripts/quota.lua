-- Gives a call its turn under a fleet's caps, as the microseconds that it must wait, or else -1.
-- CALLS scores each running call by when it is taken for dead. PACE holds the next free turn.

local CALLS, PACE = KEYS[2], KEYS[3]
local token, most, interval = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local longest_wait, life, is_forced = tonumber(ARGV[4]), tonumber(ARGV[5]), ARGV[6] == '1'

local time = now()
-- A full Redis checks only a script's first write, and this one passes.
redis.call('ZREMRANGEBYSCORE', CALLS, '-inf', digits(time))
local turn = math.max(time, tonumber(redis.call('HGET', PACE, 'next')) or 0)
local is_full = most > 0 and redis.call('ZCOUNT', CALLS, '-inf', '+inf') >= most
if not is_forced and (is_full or turn - time > longest_wait) then
  return -1
end

--- Keeps `key` at least until `moment`.
---@param key string
---@param moment number microseconds
local function keep(key, moment)
  local left = math.ceil((moment - time) / 1000)
  redis.call('PEXPIRE', key, math.max(left, redis.call('PTTL', key)))
end

if interval > 0 then
  redis.call('HSET', PACE, 'next', digits(turn + interval))
  keep(PACE, turn + interval + life)
end
if most > 0 then
  redis.call('ZADD', CALLS, digits(turn + life), token)
  keep(CALLS, turn + life)
end
return is_forced and 0 or turn - time
