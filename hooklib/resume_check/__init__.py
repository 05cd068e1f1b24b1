"""`check_resume`: breaking a job, to see whether it resumes exactly."""
