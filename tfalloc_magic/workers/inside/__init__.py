"""What runs in the template and in the workers that it forks."""
