"""Plain data that the build and the backends share: requests, plans, jobs and reports."""
