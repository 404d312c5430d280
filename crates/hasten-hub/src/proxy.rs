//! The proxy that the environment names.

use ureq::Proxy;

/// The proxy for requests of one scheme, with `also_exempt` beside the hosts of `no_proxy`.
///
/// `ureq` can read these variables itself, but it ignores the scheme and skips a malformed address without a word.
pub fn proxy_from(
    variable: impl Fn(&str) -> Option<String>,
    is_https: bool,
    also_exempt: &[&str],
) -> Result<Option<Proxy>, String> {
    let of_scheme = if is_https { ["https_proxy", "HTTPS_PROXY"] } else { ["http_proxy", "HTTP_PROXY"] };
    let mut names = of_scheme.into_iter().chain(["all_proxy", "ALL_PROXY"]);
    let Some((name, address)) = names.find_map(|name| Some((name, variable(name)?))) else { return Ok(None) };
    let invalid = |_| format!("{name} must be an address such as http://proxy.example:3128");
    let parsed = Proxy::new(&address).map_err(invalid)?;
    let mut proxy = Proxy::builder(parsed.protocol()).host(parsed.host()).port(parsed.port());
    if let Some(username) = parsed.username() {
        proxy = proxy.username(username);
    }
    if let Some(password) = parsed.password() {
        proxy = proxy.password(password);
    }
    let exempt = variable("no_proxy").or_else(|| variable("NO_PROXY")).unwrap_or_default();
    let exempt = exempt.split(',').map(str::trim).filter(|host| !host.is_empty());
    for host in exempt.chain(also_exempt.iter().copied()) {
        // As in curl, a name also exempts its subdomains.
        proxy = proxy.no_proxy(host).no_proxy(&format!(".{host}"));
    }
    proxy.build().map(Some).map_err(invalid)
}
