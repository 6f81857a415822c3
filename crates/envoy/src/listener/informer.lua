-- Appends source.principal to a CheckRequest. Protobuf reads that as a merge, so the rest is not decoded.

local function varint(number)
  if number < 128 then return string.char(number) end
  return string.char(number % 128 + 128) .. varint(math.floor(number / 128))
end

local function field(number, bytes)
  return varint(number * 8 + 2) .. varint(#bytes) .. bytes
end

local function frame(message)
  local function byte(place) return math.floor(#message / 256 ^ place) % 256 end
  return string.char(0, byte(3), byte(2), byte(1), byte(0)) .. message
end

function envoy_on_request(handle)
  local body = handle:body()
  local headers = handle:headers()
  local principal = field(1, field(1, field(4, headers:get("x-rbacd-caller"))))
  body:setBytes(frame(body:getBytes(5, body:length() - 5) .. principal))
  headers:add("x-rbacd-informed", headers:get("x-rbacd-authorizer"))
end
