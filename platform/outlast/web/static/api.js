// Calls to the controller. The session is kept in local storage, which no other host or port can read.

const SESSION = "outlast-session";
const PATIENCE_MS = 20_000;

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

async function call(method, path, credential) {
  const response = await fetch(`api/${path}`, {
    method,
    headers: credential ? { Authorization: `Bearer ${credential}` } : {},
    cache: "no-store",
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({}));
  throw new Refusal(response.status, body.detail ?? `The controller answered ${response.status}.`);
}

export function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  return call("GET", `${path}?${new URLSearchParams(given)}`, localStorage.getItem(SESSION));
}

/** Exchange a ticket, or the cluster's token, for a session. Neither is kept. */
export async function signIn(credential) {
  if (!/^[!-~]+$/.test(credential)) throw new Refusal(401, "That cannot be a token.");
  localStorage.setItem(SESSION, await call("POST", "sessions", credential));
}

export function signOut() {
  localStorage.removeItem(SESSION);
}
