-- Notes that a node is alive, and counts those that are. KEYS[1] scores each by when it is taken for dead.

local NODES, LIFE = KEYS[1], 5000
local time = now()
-- A full Redis checks only a script's first write, and this one passes.
redis.call('ZREMRANGEBYSCORE', NODES, '-inf', digits(time))
redis.call('ZADD', NODES, digits(time + 1000 * LIFE), ARGV[1])
redis.call('PEXPIRE', NODES, LIFE)
return redis.call('ZCOUNT', NODES, '-inf', '+inf')
