//! Where things are in etcd. These keys outlive releases.

/// The prefix of all of one cluster's keys, ending in one slash.
#[derive(Clone)]
pub struct Keys(String);

#[derive(Clone)]
pub struct RunKeys {
    pub run: String,
    pub owner: String,
    pub head: String,
    pub catalog: String,
    /// Takes the place of `catalog` while the name has no run.
    pub deleted: String,
    /// The prefix of its commits.
    pub log: String,
}

impl Keys {
    pub fn new(prefix: &str) -> Self {
        Self(format!("{}/", prefix.trim_end_matches('/')))
    }

    pub fn format(&self) -> String {
        self.under("format")
    }

    pub fn store_id(&self) -> String {
        self.under("id")
    }

    pub fn servers(&self) -> String {
        self.under("servers/")
    }

    pub fn server(&self, lease: i64) -> String {
        format!("{}{lease:016x}", self.servers())
    }

    pub fn heads(&self) -> String {
        self.under("heads/")
    }

    pub fn catalog(&self) -> String {
        self.under("catalog/")
    }

    pub fn deleted(&self) -> String {
        self.under("deleted/")
    }

    /// The prefixes of all keys but the format's and the id's.
    pub fn families(&self) -> [String; 6] {
        [self.servers(), self.owners(), self.heads(), self.catalog(), self.deleted(), self.logs()]
    }

    pub fn run(&self, run: &str) -> RunKeys {
        RunKeys {
            run: run.to_owned(),
            owner: self.owners() + run,
            head: self.heads() + run,
            catalog: self.catalog() + run,
            deleted: self.deleted() + run,
            // The length keeps the commits of "a" apart from those of "a/0".
            log: format!("{}{}:{run}/", self.logs(), run.len()),
        }
    }

    fn owners(&self) -> String {
        self.under("owners/")
    }

    fn logs(&self) -> String {
        self.under("log/")
    }

    fn under(&self, name: &str) -> String {
        self.0.clone() + name
    }
}

impl RunKeys {
    /// The prefix of one commit's parts.
    pub fn commit(&self, sequence: u64) -> String {
        format!("{}{sequence:016x}/", self.log)
    }

    pub fn part(&self, sequence: u64, index: usize) -> String {
        format!("{}{index:08x}", self.commit(sequence))
    }

    pub fn past_the_log(&self) -> String {
        self.commit(u64::MAX)
    }
}
