//! Pushing files to a model repository, with the requests that `huggingface_hub` makes.

mod commit;
mod lfs;
mod unfinished;

use std::path::PathBuf;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};
use ureq::Body;
use ureq::http::{Request, Response, header};

pub use self::commit::{Commit, Contents};
use crate::client::{Client, Credential};
use crate::repo_id::{RepoId, RepoType};
use crate::retry::{Backoff, Failure};
use crate::{Error, Result, names};

const RETRIES: u32 = 5;
const TOKEN_REMEDY: &str = "Set HF_TOKEN to a token that may write, or run `hf auth login`";

/// Who may read a repository.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visibility {
    /// Its owner, or the members of its organisation.
    Private,
    /// Anyone.
    Public,
}

/// A model repository that the token may write to.
pub struct Destination {
    client: Arc<Client>,
    /// The folder for records of unfinished uploads.
    uploads: Option<PathBuf>,
    repo: RepoId,
    /// What it was found to be, which may differ from what was asked for.
    visibility: Visibility,
}

#[derive(Deserialize)]
struct Info {
    id: String,
    /// The commit of `main`.
    sha: String,
    #[serde(default)]
    private: bool,
}

impl Destination {
    /// Refuses a name that no repository can have.
    pub fn check_name(name: &str) -> Result<()> {
        if names::is_repo_id(name) {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "{name:?} cannot name a repository. Give OWNER/NAME or NAME, in letters, digits, `-`, `_` and `.`"
        )))
    }

    pub(crate) fn open(
        client: Arc<Client>,
        uploads: Option<PathBuf>,
        name: &str,
        visibility: Visibility,
    ) -> Result<Self> {
        Self::check_name(name)?;
        if client.user_token()?.is_none() {
            return Err(Error::Invalid(format!(
                "pushing to {name} needs a token. {TOKEN_REMEDY}, and leave HF_HUB_DISABLE_IMPLICIT_TOKEN unset"
            )));
        }
        let id = if name.contains('/') {
            name.to_owned()
        } else {
            format!("{}/{name}", user_name(&client).map_err(|failure| explain(&client, name, failure))?)
        };
        let mut this = Self { repo: RepoId::new(RepoType::Model, &id, None)?, client, uploads, visibility };
        let info = this.create().map_err(|failure| this.explain(failure))?;
        // The Hub's own spelling, since it redirects any other.
        this.repo = RepoId::new(RepoType::Model, &info.id, None)?;
        this.visibility = if info.private { Visibility::Private } else { Visibility::Public };
        let url = this.api_url("/auth-check/write");
        Backoff::new(RETRIES).run(&id, || this.client.check(&url)).map_err(|failure| this.explain(failure))?;
        Ok(this)
    }

    /// `owner/name`.
    pub fn id(&self) -> &str {
        &self.repo.id
    }

    /// The address of its page.
    pub fn url(&self) -> String {
        self.client.page(&self.repo)
    }

    /// Who may read it. A repository that was there already keeps its own visibility.
    pub fn visibility(&self) -> Visibility {
        self.visibility
    }

    fn create(&self) -> std::result::Result<Info, Failure> {
        let (organization, name) = self.id().split_once('/').unwrap_or_default();
        let visibility = if self.visibility == Visibility::Private { "private" } else { "public" };
        let body = json!({ "name": name, "organization": organization, "type": "model", "visibility": visibility });
        let url = self.client.url("api/repos/create");
        let label = format!("the request to create {}", self.id());
        match Backoff::sending(RETRIES).run(&label, || post_json(&self.client, &url, &body)) {
            Ok(_) | Err(Failure::Rejected { status: 409, .. }) => self.info_with_retries(),
            // A token may write to a repository that it could not have created.
            Err(refusal @ Failure::Rejected { status: 401..=403, .. }) => match self.info_with_retries() {
                Err(Failure::Denied { .. }) => Err(refusal),
                outcome => outcome,
            },
            Err(failure) => Err(failure),
        }
    }

    fn info_with_retries(&self) -> std::result::Result<Info, Failure> {
        Backoff::new(RETRIES).run(self.id(), || self.info())
    }

    fn info(&self) -> std::result::Result<Info, Failure> {
        let info: Info = self.client.get_json(&self.api_url(""))?.value;
        if !names::is_commit(&info.sha) {
            return Err(Failure::Permanent("it named no valid commit".into()));
        }
        Ok(info)
    }

    fn api_url(&self, route: &str) -> String {
        self.client.url(&format!("{}{route}", self.repo.api()))
    }

    fn explain(&self, failure: Failure) -> Error {
        explain(&self.client, self.id(), failure)
    }
}

fn user_name(client: &Client) -> std::result::Result<String, Failure> {
    #[derive(Deserialize)]
    struct User {
        name: String,
    }
    let url = client.url("api/whoami-v2");
    Ok(Backoff::new(RETRIES).run("the token's user", || client.get_json::<User>(&url))?.value.name)
}

fn post_json(client: &Client, url: &str, body: &Value) -> std::result::Result<Response<Body>, Failure> {
    let request = Request::post(url).header(header::CONTENT_TYPE, "application/json");
    client.write(request, Credential::User, body.to_string())
}

fn explain(client: &Client, id: &str, failure: Failure) -> Error {
    let endpoint = client.origin();
    let cause = failure.cause();
    match failure {
        Failure::Local(error) => error,
        Failure::Denied { .. } | Failure::Rejected { status: 401 | 403, .. } => Error::NotFound(format!(
            "{endpoint} does not let the token write to {id} ({cause}). Check the owner's name. {TOKEN_REMEDY}"
        )),
        Failure::Rejected { .. } => Error::Invalid(format!("{endpoint} refuses the push to {id} ({cause})")),
        _ => Error::Network(format!(
            "could not push to {id} at {endpoint}: {cause}. Check the network, HF_ENDPOINT and any proxy"
        )),
    }
}
