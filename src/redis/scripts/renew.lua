-- Extends a lease that is still ours, and with 'open' tells its waiters to go alone.

local LEASE = KEYS[2]
local token, lease_time, channel, wake, open = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5] == '1'

if redis.pcall('HGET', LEASE, 'token') ~= token then
  return 0
end
redis.call('PEXPIRE', LEASE, lease_time)
if open and redis.call('HSET', LEASE, 'open', 1) == 1 then
  redis.call('PUBLISH', channel, wake)
end
return 1
