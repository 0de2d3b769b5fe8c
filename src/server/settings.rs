//! What a server can be told, as flags. Each is also a variable and a key of the settings file.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use clap::builder::BoolishValueParser;

use super::backups::Schedule;
use crate::base::error::{Result, ensure};
use crate::wire::DEFAULT_ADDRESS;
use crate::wire::tls::Identity;

const ACCESS: &str = "Access";

#[derive(Default, clap::Args)]
pub struct Settings {
    /// The address to listen on. Port 0 picks a free one, which is logged
    #[arg(long, value_name = "ADDR", env = "SEEDBANK_LISTEN", default_value = DEFAULT_ADDRESS)]
    pub listen: String,
    /// Where the state is kept. Created if it is missing [default: seedbank-data]
    #[arg(long, value_name = "DIR", env = "SEEDBANK_DATA_DIR")]
    data_dir: Option<PathBuf>,
    /// Disk space to hold back, so that the server can start and delete on a full disk [default: 32MiB]
    #[arg(long, value_name = "SIZE", env = "SEEDBANK_DISK_RESERVE")]
    disk_reserve: Option<ByteSize>,
    /// Use a data directory that cannot be locked. Make sure yourself that only one server does
    #[arg(long, env = "SEEDBANK_ALLOW_UNLOCKED", value_parser = BoolishValueParser::new())]
    pub allow_unlocked: bool,
    /// The most that the stored snapshots and checkpoints of one run may take, such as 10GB
    #[arg(long, value_name = "SIZE", env = "SEEDBANK_SNAPSHOT_QUOTA")]
    pub snapshot_quota: Option<ByteSize>,
    /// Serve Prometheus metrics here, at /metrics
    #[arg(long, value_name = "ADDR", env = "SEEDBANK_METRICS_LISTEN")]
    pub metrics_listen: Option<String>,
    /// Also serve gRPC health here without TLS, for probes
    #[arg(long, value_name = "ADDR", env = "SEEDBANK_HEALTH_LISTEN")]
    pub health_listen: Option<String>,

    /// The TOML file of bearer tokens, one of which every caller must then send
    #[arg(long, value_name = "FILE", env = "SEEDBANK_TOKENS", help_heading = ACCESS)]
    pub tokens: Option<PathBuf>,
    /// Serve TLS with this PEM certificate chain
    #[arg(long, value_name = "FILE", env = "SEEDBANK_TLS_CERT", help_heading = ACCESS)]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE", env = "SEEDBANK_TLS_KEY", help_heading = ACCESS)]
    tls_key: Option<PathBuf>,
    /// Require of every client a certificate that one of these authorities has signed
    #[arg(long, value_name = "FILE", env = "SEEDBANK_TLS_CLIENT_CA", help_heading = ACCESS)]
    pub(super) tls_client_ca: Option<PathBuf>,
    /// Who signed the other servers' certificates [default: --tls-client-ca, or the system's]
    #[arg(long, value_name = "FILE", env = "SEEDBANK_TLS_PEER_CA", help_heading = ACCESS)]
    tls_peer_ca: Option<PathBuf>,
    /// With neither tokens nor client certificates, let in other users, and listen beyond loopback
    #[arg(long, env = "SEEDBANK_ALLOW_UNAUTHENTICATED", value_parser = BoolishValueParser::new(), help_heading = ACCESS)]
    allow_unauthenticated: bool,
    /// Take tokens beyond loopback without TLS
    #[arg(long, env = "SEEDBANK_ALLOW_PLAINTEXT", value_parser = BoolishValueParser::new(), help_heading = ACCESS)]
    allow_plaintext: bool,

    #[command(flatten)]
    pub(super) backups: Schedule,

    #[command(flatten)]
    pub etcd: EtcdSettings,
}

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct EtcdSettings {
    /// Keep the state in this etcd, which several servers may share
    #[arg(long = "etcd", value_name = "URL,...", env = "SEEDBANK_ETCD", value_delimiter = ',')]
    pub urls: Vec<String>,
    /// Where the other servers reach this one [default: the address it listens on]
    #[arg(long, value_name = "ADDR", env = "SEEDBANK_ADVERTISE")]
    pub advertise: Option<String>,
    /// What all of the cluster's keys in etcd start with
    #[arg(
        long = "etcd-prefix",
        value_name = "PREFIX",
        env = "SEEDBANK_ETCD_PREFIX",
        default_value = "/seedbank"
    )]
    pub prefix: String,
    /// Who signed etcd's certificates [default: the system's authorities]
    #[arg(long = "etcd-ca", value_name = "FILE", env = "SEEDBANK_ETCD_CA")]
    pub ca: Option<PathBuf>,
    /// The certificate to show to etcd
    #[arg(long = "etcd-cert", value_name = "FILE", env = "SEEDBANK_ETCD_CERT")]
    pub cert: Option<PathBuf>,
    /// That certificate's private key
    #[arg(long = "etcd-key", value_name = "FILE", env = "SEEDBANK_ETCD_KEY")]
    pub key: Option<PathBuf>,
    /// The etcd user to log in as
    #[arg(long = "etcd-user", value_name = "NAME", env = "SEEDBANK_ETCD_USER")]
    pub user: Option<String>,
    /// The file that holds that user's password
    #[arg(long = "etcd-password-file", value_name = "FILE", env = "SEEDBANK_ETCD_PASSWORD_FILE")]
    pub password_file: Option<PathBuf>,
    /// Compact etcd's history even if others use the etcd, whose history goes too
    #[arg(long = "etcd-compaction", env = "SEEDBANK_ETCD_COMPACTION", value_parser = BoolishValueParser::new())]
    pub compaction: bool,
    /// Leave compacting etcd's history to someone else
    #[arg(long = "etcd-no-compaction", env = "SEEDBANK_ETCD_NO_COMPACTION", value_parser = BoolishValueParser::new())]
    pub no_compaction: bool,
}

impl Settings {
    /// For a server whose data is thrown away. No flag or variable has a say in them.
    pub fn scratch(listen: SocketAddr, data_dir: PathBuf) -> Self {
        Self {
            listen: listen.to_string(),
            data_dir: Some(data_dir),
            disk_reserve: Some(ByteSize(0)),
            allow_unlocked: true,
            ..Self::default()
        }
    }

    pub(super) fn data_dir(&self) -> &Path {
        self.data_dir.as_deref().unwrap_or(Path::new("seedbank-data"))
    }

    pub(super) fn disk_reserve(&self) -> u64 {
        self.disk_reserve.unwrap_or(ByteSize::mib(32)).as_u64()
    }

    /// Refuses settings that would be unsafe, or silently do nothing.
    pub(super) fn check(&self, address: SocketAddr) -> Result<()> {
        ensure!(
            is_local(address) || !self.is_private(),
            InvalidArgument,
            "anyone who can reach {address} could change any run; give --tokens or \
             --tls-client-ca, or on a network that you trust, --allow-unauthenticated"
        );
        ensure!(
            is_local(address) || !self.keeps_tokens_on_loopback(),
            InvalidArgument,
            "tokens would reach {address} as plain text; give --tls-cert and --tls-key, or on a \
             network that you trust, --allow-plaintext"
        );
        ensure!(
            self.tls_cert.is_some() || (self.tls_client_ca.is_none() && self.tls_peer_ca.is_none()),
            InvalidArgument,
            "--tls-client-ca and --tls-peer-ca need --tls-cert and --tls-key"
        );
        let EtcdSettings { urls, advertise, ca, cert, key, user, password_file, .. } = &self.etcd;
        ensure!(
            urls.is_empty() || self.data_dir.is_none(),
            InvalidArgument,
            "the state is kept either in --data-dir or in --etcd, so give only one"
        );
        ensure!(
            urls.is_empty() || (self.disk_reserve.is_none() && !self.allow_unlocked),
            InvalidArgument,
            "--disk-reserve and --allow-unlocked are for a data directory, and do nothing with --etcd"
        );
        ensure!(
            !(self.etcd.compaction && self.etcd.no_compaction),
            InvalidArgument,
            "give only one of --etcd-compaction and --etcd-no-compaction"
        );
        let names_files = [ca, cert, key, password_file].iter().any(|file| file.is_some());
        ensure!(
            !urls.is_empty() || !(names_files || advertise.is_some() || user.is_some()),
            InvalidArgument,
            "--advertise and the --etcd-* settings need --etcd"
        );
        self.backups.check()
    }

    pub(super) fn warn(&self, address: SocketAddr) {
        if is_local(address) {
            return;
        }
        if !self.authenticates() {
            tracing::warn!(
                "there is no authentication: anyone who can reach {address} can change any run"
            );
        } else if self.tls_cert.is_none() {
            tracing::warn!("there is no TLS, so tokens cross the network as plain text");
        }
    }

    pub(super) fn peer_ca(&self) -> Option<&Path> {
        self.tls_peer_ca.as_deref().or(self.tls_client_ca.as_deref())
    }

    pub(super) fn identity(&self) -> Result<Option<Identity<'_>>> {
        Identity::new(self.tls_cert.as_deref(), self.tls_key.as_deref(), "--tls-cert and --tls-key")
    }

    pub fn has_credentials(&self) -> bool {
        self.tokens.is_some() || self.tls_cert.is_some() || self.etcd.uses_tls()
    }

    /// Whether it is for the user who started it alone.
    pub(super) fn is_private(&self) -> bool {
        !self.authenticates() && !self.allow_unauthenticated
    }

    /// Whether it has tokens, and neither TLS nor leave to do without.
    pub(super) fn keeps_tokens_on_loopback(&self) -> bool {
        self.tokens.is_some() && self.tls_cert.is_none() && !self.allow_plaintext
    }

    fn authenticates(&self) -> bool {
        self.tokens.is_some() || self.tls_client_ca.is_some()
    }
}

impl EtcdSettings {
    pub(super) fn identity(&self) -> Result<Option<Identity<'_>>> {
        Identity::new(self.cert.as_deref(), self.key.as_deref(), "--etcd-cert and --etcd-key")
    }

    pub(super) fn uses_tls(&self) -> bool {
        let is_secure = |url: &String| url.trim().starts_with("https://");
        self.ca.is_some() || self.cert.is_some() || self.urls.iter().any(is_secure)
    }
}

fn is_local(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}
