// What a view shows is in the address, as #view/id?name=value, so that a reload, Back and a link
// all bring it back. Views change the address, and draw only what it then says.

import { query } from "./api.js";

export function currentAddress() {
  const [, view, id, rest] = /^#?([^/?]*)\/?([\w-]*)[^?]*\??(.*)/.exec(location.hash);
  return { view, id: id || undefined, params: Object.fromEntries(new URLSearchParams(rest)) };
}

export function href(view, id, params = {}) {
  const rest = String(query(params));
  return `#${view}${id ? `/${id}` : ""}${rest && `?${rest}`}`;
}

/** With `replace`, Back passes over the address that is left. */
export function go(to, { replace = false } = {}) {
  if (replace) location.replace(to);
  else location.hash = to;
}
