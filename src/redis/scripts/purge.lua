-- Logs purges, and announces each. ARGV[3] on are their members in the log.

local MOST_LABELS, MOST_PREFIXES, META = 100000, 4096, 4
local channel, node = ARGV[1], ARGV[2]
local head, floor, prefixes = open_log()

for index = 3, #ARGV do
  local member = ARGV[index]
  local is_prefix = string.sub(member, 2, 2) == '/'
  head = head + 1
  prefixes = is_prefix and head or prefixes
  redis.call('ZADD', LOG, digits(is_prefix and -head or head), member)
  redis.call('PUBLISH', channel, 'P' .. node .. digits(head) .. ' ' .. member)
end

--- Forgets the `excess` oldest purges among `oldest`, and raises the floor to them.
---@param oldest string[] members and scores
---@param excess number
local function forget(oldest, excess)
  for index = 1, #oldest, 2 do
    if excess > 0 and string.find(oldest[index], '^[hs][#/]') then
      redis.call('ZREM', LOG, oldest[index])
      floor, excess = math.max(floor, math.abs(oldest[index + 1])), excess - 1
    end
  end
end

local excess = redis.call('ZCOUNT', LOG, '(0', '+inf') - MOST_LABELS
if excess > 0 then
  forget(redis.call('ZRANGEBYSCORE', LOG, '(0', '+inf', 'WITHSCORES', 'LIMIT', 0, excess), excess)
end
excess = redis.call('ZCOUNT', LOG, '-inf', 0) - META - MOST_PREFIXES
if excess > 0 then
  forget(redis.call('ZREVRANGEBYSCORE', LOG, 0, '-inf', 'WITHSCORES', 'LIMIT', 0, excess + META), excess)
end
redis.call('ZADD', LOG, digits(-head), 'head', digits(-floor), 'floor', digits(-prefixes), 'prefixes')
return head
