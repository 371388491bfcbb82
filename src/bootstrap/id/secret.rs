//! Who may join under an id: holders of its secret and of `OXCCL_SECRET`, or else one user of one host.

use std::env;

use oxccl_backend::{Error, error};
use sha2::{Digest, Sha256};

use crate::config::settings::{ENCRYPT, OPEN, SECRET};
use crate::{Settings, UniqueId};

/// Empty if there is none. A secret that comes from a file often ends in a newline.
fn users_secret() -> Vec<u8> {
    env::var_os(SECRET).unwrap_or_default().as_encoded_bytes().trim_ascii().into()
}

impl UniqueId {
    /// What ranks prove to each other. With `OXCCL_SECRET`, the id is of no use alone.
    pub(crate) fn ranks_secret(&self) -> u128 {
        match users_secret() {
            secret if secret.is_empty() => self.secret,
            secret => {
                let hash = Sha256::new_with_prefix(self.secret.to_le_bytes()).chain_update(secret).finalize();
                bytemuck::pod_read_unaligned(&hash[..16])
            }
        }
    }

    pub(crate) fn has_secret(&self) -> bool {
        !self.is_guessable || !users_secret().is_empty()
    }

    /// Without a secret, only the kernel can vouch for a rank.
    pub(crate) fn admits_only_its_user(&self, settings: &Settings) -> bool {
        !self.has_secret() && !settings.open
    }
}

pub(crate) fn encryption_needs_secret() -> Error {
    error!(
        InvalidUsage,
        "{ENCRYPT} is on, but the job has no secret to derive keys from: give all ranks the same {SECRET}, such as \
         the output of `openssl rand -hex 16`"
    )
}

pub(crate) fn needs_secret() -> Error {
    error!(
        InvalidUsage,
        "a job on several hosts needs a secret: give all ranks the same {SECRET}, such as the output of \
         `openssl rand -hex 16`, or set {OPEN}=on to let anyone join"
    )
}
