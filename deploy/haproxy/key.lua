-- At the fixed URL /v1, finds the replica from the rollout's key and puts its name in txn.pinned.
--
-- A key holds its rollout's id, and so its replica's name. Only the key of a rollout from data format 1 does not: for
-- that, each replica is asked whether it knows the key. This only routes. The replica checks the key.

local ASK_SECONDS = 3
local MAX_OWNERS = 50000

local owners, num_owners = {}, 0 -- by key, for keys without an id

-- The HTTP status, or nil if there was no answer. 401 means that the key is not this replica's.
local function ask(server, key)
  local host, port = (server:get_addr() or ""):match("^%[?(.-)%]?:(%d+)$")
  local socket = core.tcp()
  socket:settimeout(ASK_SECONDS)
  local request = "GET /v1/rollout HTTP/1.0\r\nHost: localhost\r\nx-api-key: " .. key .. "\r\n\r\n"
  local line = host and socket:connect(host, tonumber(port)) and socket:send(request) and socket:receive("*l")
  socket:close()
  return line and line:match("^HTTP/%S+ (%d+)")
end

-- The replica that knows the key. Failing that, nil, and whether a replica that might know it gave no answer.
local function find_owner(key)
  local is_unsure = false
  for name, server in pairs(known_replicas()) do
    local status = ask(server, key)
    if status and status ~= "401" and status ~= "404" then
      if num_owners == MAX_OWNERS then
        owners, num_owners = {}, 0
      end
      owners[key], num_owners = name, num_owners + 1
      return name
    end
    is_unsure = is_unsure or not status
  end
  return nil, is_unsure
end

core.register_action("read_key", { "http-req" }, function(txn)
  local bearer = (txn.f:req_fhdr("authorization") or ""):match("^[Bb][Ee][Aa][Rr][Ee][Rr] +(%S+)")
  for _, key in ipairs({ bearer or "", txn.f:req_fhdr("x-api-key") or "" }) do
    local name, is_unsure = key:match("^tbr%-([%w-]+)_%x+_%x+$") or owners[key], false
    if not name and #key == 52 and key:find("^tbr%-%x+$") then
      name, is_unsure = find_owner(key)
    end
    if name then
      return txn:set_var("txn.pinned", name)
    elseif is_unsure then
      txn:set_var("txn.unsure", true)
    end
  end
end)
