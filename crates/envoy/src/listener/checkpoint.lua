-- Sends the CheckRequest of Envoy's network ext_authz filter. The HTTP one would describe the tunnel, not the caller.

local function varint(number)
  if number < 128 then return string.char(number) end
  return string.char(number % 128 + 128) .. varint(math.floor(number / 128))
end

local function field(number, bytes)
  if not bytes or bytes == "" or bytes == "-" then return "" end
  return varint(number * 8 + 2) .. varint(#bytes) .. bytes
end

local function peer(address, service, principal)
  local host, port = address:match("^%[?(.-)%]?:(%d+)$")
  local socket = field(2, host) .. varint(3 * 8) .. varint(tonumber(port))
  return field(1, field(1, socket)) .. field(2, service) .. field(4, principal)
end

-- Returns the number and the position after it.
local function read_varint(bytes, at)
  local byte = bytes:byte(at)
  if byte < 128 then return byte, at + 1 end
  local rest, after = read_varint(bytes, at + 1)
  return byte - 128 + 128 * rest, after
end

-- CheckResponse and Status hold only varints and fields with a length.
local function first_field(message)
  local at, found = 1, nil
  while at <= #message do
    local tag, value
    tag, at = read_varint(message, at)
    value, at = read_varint(message, at)
    if tag % 8 == 2 then value, at = message:sub(at, at + value - 1), at + value end
    if math.floor(tag / 8) == 1 then found = value end
  end
  return found
end

-- Returns the status of a refusal, or "yes".
local function ask(handle, headers)
  local timeout, fail_open, host, cluster = headers:get("x-rbacd-authorizer"):match("^(%S+) (%S+) (%S+) (.+)$")
  local source = peer(headers:get("x-rbacd-source"), nil, headers:get("x-rbacd-caller"))
  local destination = peer(headers:get(":authority"), headers:get("x-rbacd-sni"), headers:get("x-rbacd-server"))
  local no_metadata = varint(11 * 8 + 2) .. varint(0)
  local check = field(1, field(1, source) .. field(2, destination) .. no_metadata)
  local frame = string.char(0, 0, math.floor(#check / 65536), math.floor(#check / 256) % 256, #check % 256) .. check
  local answer, body = handle:httpCall(cluster, {
    [":method"] = "POST",
    [":path"] = "/envoy.service.auth.v3.Authorization/Check",
    [":authority"] = host,
    ["content-type"] = "application/grpc",
    ["te"] = "trailers",
  }, frame, tonumber(timeout))
  if answer[":status"] ~= "200" or not body or #body < 5 or body:byte(1) ~= 0 then
    return fail_open == "true" and "yes" or "424"
  end
  return (first_field(first_field(body:sub(6)) or "") or 0) == 0 and "yes" or "403"
end

-- A tunnel that fails is tried again, which must not ask again. Each worker remembers its latest answers.
local recent, older, count = {}, {}, 0

function envoy_on_request(handle)
  local headers = handle:headers()
  local connection = headers:get("x-rbacd-connection")
  local answer = recent[connection] or older[connection]
  if not answer then
    answer = ask(handle, headers)
    if count == 4096 then recent, older, count = {}, recent, 0 end
    recent[connection], count = answer, count + 1
  end
  if answer ~= "yes" then return handle:respond({[":status"] = answer}, "") end
  headers = handle:headers()
  headers:add("x-rbacd-approved", headers:get("x-rbacd-application"))
end
