-- Tries each command that the other scripts use, since they pass over some errors. KEYS[2] is scratch.

local SCRATCH, channel = KEYS[2], ARGV[1]

local commands = {
  { 'DEL', SCRATCH }, { 'TIME' }, { 'PUBLISH', channel, '' },
  { 'HSET', SCRATCH, 'x', 1 }, { 'HGET', SCRATCH, 'x' }, { 'HMGET', SCRATCH, 'x' }, { 'HEXISTS', SCRATCH, 'x' },
  { 'PEXPIRE', SCRATCH, 1000 }, { 'PTTL', SCRATCH }, { 'DEL', SCRATCH },
  { 'ZADD', SCRATCH, 1, 'x' }, { 'ZMSCORE', SCRATCH, 'x' }, { 'ZCOUNT', SCRATCH, 0, 1 },
  { 'ZRANGEBYSCORE', SCRATCH, 0, 1 }, { 'ZREVRANGEBYSCORE', SCRATCH, 1, 0 }, { 'ZREM', SCRATCH, 'x' },
}
for _, command in ipairs(commands) do
  local reply = redis.pcall(unpack(command))
  if type(reply) == 'table' and reply.err then
    redis.pcall('DEL', SCRATCH)
    local need = command[1] == 'ZMSCORE' and ', which needs Redis 6.2 or later' or ''
    return redis.error_reply('ERR the server refuses ' .. command[1] .. need .. ': ' .. reply.err)
  end
end
return 1
