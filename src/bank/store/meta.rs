//! What the database and the journal must agree on.

#[derive(Clone, Copy)]
pub struct Meta {
    /// Ties the journal to its database.
    pub store_id: u64,
    pub journal_sectors: u64,
    /// The last flush. The journal has the commits that follow it.
    pub sequence: u64,
    /// The last of those that the database holds as well.
    pub written_through: u64,
}
