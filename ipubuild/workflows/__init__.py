"""What people do with builds."""
