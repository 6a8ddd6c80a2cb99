-- Reads the top-level "group" of a JSON body into txn.group.
-- HAProxy's json_query cannot: it gives up on a \u escape above Latin-1, and on a deeply nested tool schema.

local ESCAPES = { b = "\b", f = "\f", n = "\n", r = "\r", t = "\t" }
local QUOTE, OPEN_OBJECT, OPEN_ARRAY = ('"{['):byte(1, 3)

-- The position of the quote that closes the string which opens at `at`.
local function string_end(body, at)
  at = body:find('["\\]', at + 1)
  while at and body:byte(at) ~= QUOTE do
    at = body:find('["\\]', at + 2)
  end
  return at
end

-- Callers differ in what they escape, and one group must be one group however it is spelled.
local function unescape(text)
  local halves = text:gsub("\\(.)(%x?%x?%x?%x?)", function(letter, digits)
    if letter == "u" and #digits == 4 then
      return utf8.char(tonumber(digits, 16))
    end
    return (ESCAPES[letter] or letter) .. digits
  end)
  -- The two halves of a surrogate pair, each now three bytes long.
  return (halves:gsub("\xED([\xA0-\xAF])(.)\xED([\xB0-\xBF])(.)", function(a, b, c, d)
    local bits = (a:byte() & 15) << 16 | (b:byte() & 63) << 10 | (c:byte() & 15) << 6 | d:byte() & 63
    return utf8.char(0x10000 + bits)
  end))
end

local function group_of(body)
  local depth, at = 0, body:find("{", 1, true)
  while at do
    local byte = body:byte(at)
    if byte == QUOTE then
      local last = string_end(body, at)
      if not last then
        return nil
      end
      local value = depth == 1 and body:sub(at, last) == '"group"' and body:match('^%s*:%s*()"', last + 1)
      if value then
        last = string_end(body, value)
        return last and unescape(body:sub(value + 1, last - 1))
      end
      at = last
    else
      depth = depth + ((byte == OPEN_OBJECT or byte == OPEN_ARRAY) and 1 or -1)
    end
    at = body:find('[]["{}]', at + 1)
  end
end

core.register_action("read_group", { "http-req" }, function(txn)
  local body = txn.f:req_body() or ""
  local group = body:find('"group"', 1, true) and group_of(body)
  if group then
    txn:set_var("txn.group", txn.c:hex(txn.c:sha1(group)))
  end
end)
