"""The blend's learners: weighted naive Bayes, a discriminant and a kernel mixture."""
