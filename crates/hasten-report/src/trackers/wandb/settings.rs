//! W&B's settings and key, from where its own client keeps them.

use std::collections::HashMap;
use std::path::PathBuf;

use crate::trackers::http::{Address, Client, basic_authorization, default_tls, variable};

/// The hosted service, as today's client names it and as earlier ones did. A stored key may be for either.
const HOSTED: [&str; 2] = ["https://api.forge.coreweave.com", "https://api.wandb.ai"];

/// What the settings files hold.
pub(super) struct Settings(HashMap<String, String>);

impl Settings {
    /// The working folder's file wins over the user's.
    pub(super) fn read() -> Self {
        let user_folder = variable("WANDB_CONFIG_DIR").map(PathBuf::from).or_else(|| in_home(".config/wandb"));
        let root = PathBuf::from(variable("WANDB_DIR").unwrap_or_default());
        let mut values = HashMap::new();
        for folder in user_folder.into_iter().chain([root.join("wandb"), root.join(".wandb")]) {
            let text = fs_err::read_to_string(folder.join("settings")).unwrap_or_default();
            let mut section = "";
            for line in text.lines().map(str::trim) {
                if line.starts_with('[') {
                    section = line;
                } else if section == "[default]"
                    && let Some((key, value)) = line.split_once('=')
                    && !value.is_empty()
                {
                    values.insert(key.trim().to_owned(), value.trim().to_owned());
                }
            }
        }
        Self(values)
    }

    /// The variable `WANDB_KEY` wins over the files.
    pub(super) fn get(&self, key: &str) -> Option<String> {
        variable(&format!("WANDB_{}", key.to_uppercase())).or_else(|| self.0.get(key).cloned())
    }

    pub(super) fn client(&self) -> Result<Client, String> {
        let urls = match self.get("base_url") {
            Some(url) => vec![url],
            None => HOSTED.map(str::to_owned).into(),
        };
        for url in urls {
            let Some(address) = Address::parse(&url) else {
                return Err("WANDB_BASE_URL is no http or https address. Set it to your server's, or unset it.".into());
            };
            if let Some(key) = self.get("api_key").or_else(|| stored_key(&address.authority)) {
                let mut client = Client::new(&address, default_tls().build())?;
                client.set_header("authorization", &basic_authorization("api", &key), "WANDB_API_KEY")?;
                return Ok(client);
            }
        }
        Err("there is no key for W&B. Set WANDB_API_KEY or run `wandb login`; or set WANDB_MODE=offline to keep a record \
             that `wandb sync` uploads later."
            .to_owned())
    }
}

fn in_home(path: &str) -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(path))
}

/// The password that `wandb login` has put in `.netrc` for this very host. The `default` entry is not W&B's.
fn stored_key(host: &str) -> Option<String> {
    let path = variable("NETRC").map(PathBuf::from).or_else(|| in_home(".netrc"))?;
    let text = fs_err::read_to_string(path).ok()?;
    let mut words = text.lines().filter(|line| !line.trim_start().starts_with('#')).flat_map(str::split_whitespace);
    let mut machine = None;
    while let Some(word) = words.next() {
        match word {
            "machine" => machine = words.next(),
            "default" => machine = None,
            "password" if machine == Some(host) => return Some(words.next()?.trim_matches('"').to_owned()),
            "login" | "account" | "password" => drop(words.next()),
            _ => {}
        }
    }
    None
}
