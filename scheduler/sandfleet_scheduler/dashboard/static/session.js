// The token. It lasts as long as the tab, and a new tab asks the open ones for it.

const KEY = "sandfleet.token";
const tabs = new BroadcastChannel(KEY);

export const session = {
  /** From `/v1/whoami`, once the server has accepted the token. */
  caller: null,
  /** Called with the reason, if any, when the token has come or gone. */
  onchange: () => {},

  get token() {
    return sessionStorage.getItem(KEY);
  },

  may(role) {
    if (this.caller.sandbox) return false; // such a token works only inside its sandbox
    return [role, "admin", role === "submit" && "templates"].some((each) => this.caller.roles.includes(each));
  },

  use(token, reason) {
    if (token) sessionStorage.setItem(KEY, token);
    else sessionStorage.removeItem(KEY);
    this.caller = null;
    this.onchange(reason);
  },

  signOut() {
    tabs.postMessage({ ended: this.token });
    this.use(null);
  },

  askOtherTabs() {
    tabs.postMessage({ wanted: true });
  },
};

tabs.onmessage = ({ data }) => {
  if (data.wanted && session.caller) tabs.postMessage({ token: session.token });
  else if (data.token && !session.token) session.use(data.token);
  else if (data.ended && data.ended === session.token) session.use(null);
};
