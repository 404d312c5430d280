//! What names a repository on the Hub, and a revision of it.

use std::fmt;

use crate::{Error, Result, names};

pub(crate) const DEFAULT_REVISION: &str = "main";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RepoType {
    Model,
    Dataset,
}

impl RepoType {
    /// The word in messages. Its plural is the one in the API's routes and the cache's folders.
    pub(crate) fn noun(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Dataset => "dataset",
        }
    }

    /// What a user can give in place of a Hub id.
    pub(crate) fn local_form(self) -> &'static str {
        match self {
            Self::Model => "a folder",
            Self::Dataset => "a file or folder",
        }
    }
}

/// Its parts are safe in a path. It displays as the user would write it: `owner/name` or `owner/name@revision`.
#[derive(Clone)]
pub(crate) struct RepoId {
    pub(crate) repo_type: RepoType,
    pub(crate) id: String,
    pub(crate) revision: String,
}

impl RepoId {
    pub(crate) fn new(repo_type: RepoType, id: &str, revision: Option<&str>) -> Result<Self> {
        if !names::is_repo_id(id) {
            return Err(Error::Invalid(format!("{id:?} is not the Hub id of a {}, OWNER/NAME", repo_type.noun())));
        }
        let revision = revision.unwrap_or(DEFAULT_REVISION);
        if !names::is_revision(revision) {
            return Err(Error::Invalid(format!(
                "{revision:?} cannot be a revision of {id}. Give a branch, a tag, a commit, or refs/pr/N"
            )));
        }
        let revision = if names::is_commit(revision) { revision.to_ascii_lowercase() } else { revision.to_owned() };
        Ok(Self { repo_type, id: id.to_owned(), revision })
    }

    /// The path of its page, below the endpoint.
    pub(crate) fn page(&self) -> String {
        match self.repo_type {
            RepoType::Model => self.id.clone(),
            RepoType::Dataset => format!("datasets/{}", self.id),
        }
    }

    /// The path of its API routes, below the endpoint.
    pub(crate) fn api(&self) -> String {
        format!("api/{}s/{}", self.repo_type.noun(), self.id)
    }
}

impl fmt::Display for RepoId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.revision == DEFAULT_REVISION {
            write!(formatter, "{}", self.id)
        } else {
            write!(formatter, "{}@{}", self.id, self.revision)
        }
    }
}
