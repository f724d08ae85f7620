// How numbers, times and names read.

export const NOTHING = "–";
const whole = new Intl.NumberFormat("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 6 });
const HOURS = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const DAYS = { month: "short", day: "numeric" };
const formats = {
  seconds: new Intl.DateTimeFormat(undefined, { ...HOURS, second: "2-digit" }),
  minutes: new Intl.DateTimeFormat(undefined, HOURS),
  days: new Intl.DateTimeFormat(undefined, { ...DAYS, ...HOURS }),
  full: new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long" }),
};

export const integer = (value) => whole.format(value);
export const brief = (value) => compact.format(value);
export const count = (value, noun) => `${integer(value)} ${noun}${value === 1 ? "" : "s"}`;
export const words = (name) => name.toLowerCase().replaceAll("_", " ");
export const shortNode = (id) => id.slice(0, 8);
export const percent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);

export function number(value, digits = 4) {
  if (value == null) return NOTHING;
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  return size >= 1e6 || (size > 0 && size < 1e-3) ? rounded.toExponential() : String(rounded);
}

export function duration(seconds) {
  if (seconds == null) return NOTHING;
  if (seconds <= 0) return "0 s";
  if (seconds < 0.9995) return `${number(1000 * seconds, 3)} ms`;
  if (seconds < 59.5) return `${number(seconds, seconds < 10 ? 3 : 2)} s`;
  const all = Math.round(seconds);
  const [days, hours, minutes] = [all / 86400, (all / 3600) % 24, (all / 60) % 60].map(Math.floor);
  const pair = (major, minor, unit) => (minor ? `${major} ${minor} ${unit}` : major);
  if (days) return pair(`${days} d`, hours, "h");
  return hours ? pair(`${hours} h`, minutes, "min") : pair(`${minutes} min`, all % 60, "s");
}

export function relative(time, now) {
  const apart = duration(Math.round(Math.abs(time - now)));
  if (apart === "0 s") return "just now";
  return time > now ? `in ${apart}` : `${apart} ago`;
}

/** The time of day, with the date if that could be in doubt. */
export const clock = (time, now) =>
  formats[Math.abs(now - time) < 12 * 3600 ? "seconds" : "days"].format(1000 * time);
export const tickTime = (time, span) =>
  formats[span < 300 ? "seconds" : span < 86400 ? "minutes" : "days"].format(1000 * time);
export const fullTime = (time) => formats.full.format(1000 * time);

/** Without the sequences that are meant for a terminal. */
export const plain = (text) => text.replace(/\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f]/g, "");
