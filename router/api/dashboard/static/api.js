// Calls the router's routes, and names what went wrong if it cannot.

const PATIENCE_S = 8;

/** Gives `replies` and `failures`, each by the names of `routes`. */
export async function readAll(routes, key) {
  const [replies, failures] = [{}, {}];
  const results = await Promise.all(
    Object.entries(routes).map(async ([name, path]) => [name, await call(path, key)]),
  );
  for (const [name, { reply, ...failure }] of results) {
    if (reply) replies[name] = reply;
    else failures[name] = failure;
  }
  return { replies, failures };
}

/** Gives a `reply`, or else a `status` and a `message`. */
export async function call(path, key, method = "GET") {
  const signal = AbortSignal.timeout(PATIENCE_S * 1000);
  let response, text;
  try {
    response = await fetch(path, {
      method,
      headers: authorization(key),
      cache: "no-store",
      redirect: "error",
      signal,
    });
    text = await response.text();
  } catch {
    const message = signal.aborted
      ? `The router has not answered for ${PATIENCE_S} s.`
      : "The router is unreachable.";
    return { status: 0, message };
  }
  const [body, { status }] = [parsed(text), response];
  if (response.ok && body) return { reply: body };
  if (body?.error?.code === "not_ready") return { reply: { obstacle: body.error.message } };
  const [route] = path.split("?");
  if (body?.error?.message) return { status, message: `/${route} answered ${status}. ${body.error.message}` };
  // Not our error's shape, so a proxy has answered in the router's place.
  return { status: 0, message: `The router is unreachable: /${route} got a ${status} that is not its reply.` };
}

function authorization(key) {
  // A header takes bytes, and the router compares them with the key's UTF-8.
  return key ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}
