-- Names a record, grants the lease, or says that another node holds it. The node reads a record's
-- data itself, since Lua would copy and hash every byte. With no key but the log, it judges the
-- record whose name and fields are ARGV[13] on.

local RECORD, LEASE, NEWS = KEYS[2], KEYS[3], KEYS[4]
local MOST_UNHEARD = 64
local token, lease_time, labels = ARGV[1], ARGV[2], ARGV[3]
local newer_than, younger_than, news_after = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
-- Paths do not come here, so the node checks purges by prefix itself.
local known_prefixes, prefix_hard, prefix_soft = tonumber(ARGV[7]), tonumber(ARGV[8]), tonumber(ARGV[9])
local preempt, channel, wake = ARGV[10] == '1', ARGV[11], ARGV[12]

local head, floor, prefixes = open_log()
-- The purges by prefix that the node has yet to hear of. It sees for itself whether they matter.
local unheard = {}
if prefixes > known_prefixes then
  unheard = redis.call('ZRANGEBYSCORE', LOG, '-inf', '(' .. digits(-known_prefixes), 'LIMIT', 0, MOST_UNHEARD)
  if #unheard == MOST_UNHEARD then
    return { 'behind', {} }
  end
end
local time = now()

--- Whether a hard purge since `stamp` covers the request or `tags`, and whether a soft one does.
---@param stamp number
---@param tags string
---@return boolean, boolean
local function purged_since(stamp, tags)
  if stamp == head then
    return false, false
  end
  local hard, soft = last_purges(labels .. tags)
  return math.max(hard, prefix_hard, floor) > stamp or stamp > head, math.max(soft, prefix_soft) > stamp
end

--- The reply for a record with these fields, if it is to be given, and whether a purge has voided it.
---@param key string
---@param fields string[] its version, stamp, time and tags
---@param after number
---@param oldest number
---@param is_awaited boolean? whether the node has waited for the lease after version `after`
---@return table?, boolean?
local function judge(key, fields, after, oldest, is_awaited)
  local version, stamp, age = tonumber(fields[1]), tonumber(fields[2]), math.max(time - fields[3], 0)
  if version <= after or age >= oldest then
    return nil
  end
  local void, outdated = purged_since(stamp, fields[4])
  -- A purge does not count against a node that asked before it. Only the tags of the first lease that
  -- it waited for may have been purged earlier than that.
  if void and (not is_awaited or version == after + 1 and math.max(floor, (last_purges(fields[4]))) > stamp) then
    return nil, not is_awaited
  elseif RECORD and not (void or outdated) and stamp < head and #unheard == 0 then
    -- No purge covers the record, so its stamp moves to the log's head. It then stays valid as old
    -- purges are dropped, and the next check is short.
    redis.call('HSET', key, 'stamp', digits(head))
  end
  return { 'record', unheard, version, age, outdated and 1 or 0, key }
end

--- The reply for what is at `key`, if that is to be given. The other arguments are `judge`'s.
---@param key string
---@return table?
local function offer(key, ...)
  local found = redis.pcall('HMGET', key, 'version', 'stamp', 'time', 'tags')
  local is_whole = tonumber(found[1]) and tonumber(found[2]) and tonumber(found[3]) and found[4]
  if not (is_whole and redis.call('HEXISTS', key, 'data') == 1) then
    return redis.call('DEL', key) == 1 and { 'foreign', {} } or nil
  end
  local reply, void = judge(key, found, ...)
  if void then
    redis.call('DEL', key)
  end
  return reply
end

if not RECORD then
  return not preempt and judge(ARGV[13], { unpack(ARGV, 14) }, newer_than, younger_than) or { 'alone', {} }
end

if not preempt then
  local reply = news_after and offer(NEWS, news_after, math.huge, true) or offer(RECORD, newer_than, younger_than)
  -- News that is open is for every node, since the origin has asked for a pause.
  reply = reply or redis.pcall('HGET', NEWS, 'open') == '1' and offer(NEWS, newer_than, math.huge)
  if reply then
    return reply
  end
end

local lease = redis.pcall('HMGET', LEASE, 'version', 'stamp', 'open', 'awaited')
local version, stamp = tonumber(lease[1]), tonumber(lease[2])
if version and stamp and not preempt then
  local void, outdated = purged_since(stamp, '')
  local left = redis.call('PTTL', LEASE)
  -- A node that is waiting already can use the result of a lease that has been voided since.
  if left >= 0 and (news_after and version > news_after or not (void or outdated)) then
    redis.call('HSET', LEASE, 'awaited', 1)
    return lease[3] and { 'alone', {} } or { 'held', unheard, version, left }
  end
end

version = math.max(time, (version or 0) + 1)
redis.call('DEL', LEASE)
redis.call('HSET', LEASE, 'token', token, 'version', digits(version), 'stamp', digits(head))
redis.call('PEXPIRE', LEASE, lease_time)
-- The waiters of a void lease take the first result, its own or this one's.
if lease[4] then
  redis.call('HSET', LEASE, 'awaited', 1)
end
return { 'lease', {}, version, head }
