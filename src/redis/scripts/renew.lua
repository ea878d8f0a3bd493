-- Sets the life of a lease that is still ours, and with 'open' tells its waiters to go alone. It names
-- no other key, so that it works while its slot migrates.

local LEASE = KEYS[1]
local token, lease_time, channel, wake, open = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5] == '1'

if redis.pcall('HGET', LEASE, 'token') ~= token then
  return 0
end
redis.call('PEXPIRE', LEASE, lease_time)
if open and redis.call('HSET', LEASE, 'open', 1) == 1 then
  redis.call('PUBLISH', channel, wake)
end
return 1
