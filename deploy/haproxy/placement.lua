-- Chooses the replica for a new rollout.
--
-- A replica's load is its requests in flight plus the rollouts that it was given lately. A rollout makes no request
-- while its sandbox starts, so by connections alone a whole step's rollouts would go to whichever replica was idlest
-- at that moment. Nothing here is needed to find a rollout again.
--
-- The choices are sample fetches, which HAProxy never interleaves: a group that is created at once stays together.

local HALF_LIFE = 20 -- seconds after which a placed rollout counts half
local REFUSAL_SECONDS = 10 -- a replica that cannot take rollouts has no load, and would otherwise attract them all
local MAX_GROUPS = 50000

local replicas = {} -- by name: those that have ever answered a check, since the list may hold spare names
local groups, older_groups, num_groups = {}, {}, 0

local function now()
  local time = core.now()
  return time.sec + time.usec / 1e6
end

local function has_answered(stats)
  return (stats.check_status or ""):find("L7") ~= nil
end

local function state_of(stats)
  if stats.status:find("^UP") then
    return "ready"
  end
  return stats.status:find("^DOWN") and has_answered(stats) and "not_ready" or "down"
end

local function placed_lately(replica)
  return replica.placed * 0.5 ^ ((now() - replica.placed_at) / HALF_LIFE)
end

local function count(replica, change)
  replica.placed, replica.placed_at = math.max(placed_lately(replica) + change, 0), now()
end

-- Nil for a replica that is not ready, and infinite for one that has just refused a rollout.
local function load_of(replica)
  local stats = replica.server:get_stats()
  if state_of(stats) == "ready" then
    return now() < replica.refuses_until and math.huge or stats.scur + placed_lately(replica)
  end
end

local function least_busy()
  local best, least
  for name, replica in pairs(replicas) do
    local load = load_of(replica)
    if load and (not least or load < least) then
      best, least = name, load
    end
  end
  return best
end

local function remember(group, name)
  if num_groups == MAX_GROUPS then
    groups, older_groups, num_groups = {}, groups, 0
  end
  num_groups = num_groups + (groups[group] and 0 or 1)
  groups[group] = name
end

core.register_task(function()
  while true do
    for name, server in pairs(core.backends.replicas.servers) do
      if not replicas[name] and has_answered(server:get_stats()) then
        replicas[name] = { server = server, placed = 0, placed_at = 0, refuses_until = 0 }
      end
    end
    core.msleep(250)
  end
end)

-- For key.lua: the servers, by name.
function known_replicas()
  local servers = {}
  for name, replica in pairs(replicas) do
    servers[name] = replica.server
  end
  return servers
end

core.register_fetches("least_busy", least_busy)

core.register_fetches("any_unready", function()
  for name, replica in pairs(replicas) do
    if state_of(replica.server:get_stats()) == "not_ready" then
      return name
    end
  end
end)

core.register_fetches("place", function(txn)
  local group = txn:get_var("txn.group")
  local name = group and (groups[group] or older_groups[group])
  if not name or (load_of(replicas[name]) or math.huge) == math.huge then
    name = least_busy()
  end
  if name then
    count(replicas[name], 1)
    if group then
      remember(group, name)
    end
  end
  return name
end)

core.register_action("settle", { "http-res" }, function(txn)
  local name, status = txn:get_var("txn.replica"), txn.f:status()
  local went_elsewhere = txn.f:srv_name() ~= name
  if went_elsewhere or status ~= 201 then
    count(replicas[name], -1)
  end
  if went_elsewhere or status >= 429 then
    replicas[name].refuses_until = now() + REFUSAL_SECONDS
  end
end)

core.register_fetches("is_listed", function(txn)
  return core.backends.replicas.servers[txn:get_var("txn.pinned")] ~= nil
end)

core.register_fetches("replicas", function()
  local entries = {}
  for name, replica in pairs(replicas) do
    entries[#entries + 1] = ('{"name":"%s","state":"%s"}'):format(name, state_of(replica.server:get_stats()))
  end
  table.sort(entries)
  return '{"replicas":[' .. table.concat(entries, ",") .. "]}"
end)
