//! What the tests of this target share.

mod dial;
mod fate;
mod fixture;
mod raw;
mod stage;
mod survey;

pub use dial::{Client, Dial, Frontend};
pub use fate::Fate;
pub(crate) use fixture::by_name;
pub use fixture::{Behaviour, Fixture};
pub use raw::{RawSocket, Wiretap};
pub use stage::{BACKEND_PORT, Stage, secondary_address};
pub use survey::{Outcomes, Tally, excuse_rationed_errors, is_error, survey};
