-- The heartbeat. Gives a page of the purges after the one that the node knows, or 0 for none yet.

local PAGE = 2000
local known = tonumber(ARGV[1])
local head, floor, _, born = open_log()
if known > head then
  -- A failover or an old snapshot has lost purges, so no record can be trusted.
  head, floor, _, born = begin_log(known)
end
-- A write, so that a replica refuses it.
redis.call('PEXPIRE', LOG, LOG_LIFE)

local through, purges = head, {}
---@param found string[] members and scores
local function add(found)
  for index = 1, #found, 2 do
    if string.find(found[index], '^[hs][#/]') then
      table.insert(purges, { math.abs(found[index + 1]), found[index] })
    end
  end
end

-- A new node has no entries to purge, but must know the prefixes.
if known > 0 and known < head then
  local labels = redis.call('ZRANGEBYSCORE', LOG, '(' .. digits(known), '+inf', 'WITHSCORES', 'LIMIT', 0, PAGE)
  through = #labels == 2 * PAGE and tonumber(labels[#labels]) or head
  add(labels)
end
if known < head then
  add(redis.call('ZRANGEBYSCORE', LOG, digits(-through), '(' .. digits(-known), 'WITHSCORES'))
end
return { now(), head, floor, born, through, purges }
