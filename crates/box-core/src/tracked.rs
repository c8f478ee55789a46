//! Rules cover paths, and a tracked file's content is also in `.git`. This finds such files.

use std::path::Path;

use crate::files::FileRules;
use crate::git::index::Index;
use crate::policy::Policy;
use crate::text::printable;
use crate::{FileOperation, Standing};

/// An index up to this size is read in about a millisecond.
const SMALL_INDEX: u64 = 128 << 10;

/// A search of the workspace's repository.
pub struct TrackedSecrets(Index);

impl TrackedSecrets {
    /// `None` if there is nothing to search for, or nowhere to search.
    pub fn new(workspace: &Path, rules: &FileRules) -> Option<Self> {
        rules.mediates(FileOperation::ReadContent).then(|| Index::around(workspace))?.map(Self)
    }

    /// Whether it is worth waiting for.
    pub fn is_quick(&self) -> bool {
        self.0.bytes <= SMALL_INDEX
    }

    /// A notice about the first tracked file that is hidden or labelled.
    pub fn find(self, rules: &FileRules, policy: &Policy) -> Option<String> {
        let mut requests = self.0.filter_map(|path| rules.request(FileOperation::ReadContent, &path));
        let secret = requests.find(|request| {
            request.input.is_labelled()
                || matches!(request.standing, Standing::Refused(_))
                || policy.always_forbids(request)
        })?;
        Some(format!(
            "{} is hidden or labelled, but git tracks it, so its content can be read from .git unnoticed",
            printable(&secret.subject)
        ))
    }
}
