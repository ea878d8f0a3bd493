-- Ends a lease that is still ours, and makes its writes unless a purge has voided it.
-- KEYS[3] on are the keys to write. Each has two arguments: its life, or 0 to remove it, and its data.

local LEASE = KEYS[2]
local LIFE_WHEN_FULL = 1000
local token, channel, wake, labels, tags = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local held_for, news_for_all = tonumber(ARGV[6]), ARGV[7]

local lease = redis.pcall('HMGET', LEASE, 'token', 'version', 'stamp', 'awaited')
if lease[1] ~= token then
  return 0
end
-- A full Redis refuses this write, and none after the next.
local has_room = type(redis.pcall('HSET', LEASE, 'token', token)) == 'number'
-- This is early, so that a write that fails still leaves the lease free.
redis.call('DEL', LEASE)
if lease[4] then
  redis.call('PUBLISH', channel, wake)
end

local head, floor = open_log()
local stamp = tonumber(lease[3])
if stamp ~= head and math.max(floor, last_purges(labels .. tags)) > stamp then
  return 0
end
-- Dated by when they were sent, which may be long ago. A version is the time that its lease began.
local time = digits(math.min(now(), lease[2] + held_for))
for index = 3, #KEYS do
  local key, life, data = KEYS[index], ARGV[2 * index + 2], ARGV[2 * index + 3]
  local existing = redis.pcall('HGET', key, 'version')
  local is_newer = life ~= '0' and type(existing) == 'string' and (tonumber(existing) or 0) > tonumber(lease[2])
  if not is_newer then
    redis.call('DEL', key)
    -- With no room, a result is left only for the nodes that wait for it.
    if life ~= '0' and (has_room or lease[4]) then
      redis.call('HSET', key, 'version', lease[2], 'stamp', lease[3], 'time', time, 'tags', tags, 'data', data)
      redis.call('PEXPIRE', key, has_room and life or math.min(life, LIFE_WHEN_FULL))
      if key == news_for_all then
        redis.call('HSET', key, 'open', 1)
      end
    end
  end
end
return 1
